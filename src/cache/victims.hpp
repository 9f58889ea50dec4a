#pragma once

#include <optional>
#include <vector>

#include "cache/table.hpp"

namespace tensorshm::cache {

/// The times of use that one call gives its keys: the first key gets the latest.
struct Uses {
  /// Set in a time of use by a match, so that the get which follows is not another hit.
  static constexpr std::uint64_t matched = 1;

  std::uint64_t of(std::size_t position) const { return (start + count - position) * 2; }
  bool has(std::uint64_t last_use) const { return last_use / 2 - start - 1 < count; }

  std::uint64_t start = 0;
  std::uint64_t count = 0;
};

/// Finds blocks for one member to write to: free ones, and then the least recently used.
///
/// A list in shared memory would need a lock. But times of use only grow, so the oldest eighth of
/// one pass over the records stays the oldest, apart from the blocks that have been used since.
class Victims {
 public:
  explicit Victims(const protocol::CacheIndex& index) : index_(index) {}

  /// Claims one for `member`, which has been no use of `own`. Nothing if all others are being read
  /// or written.
  std::optional<Found> claim(std::uint8_t member, const Uses& own);

 private:
  struct Candidate {
    std::uint64_t last_use = 0;  ///< Zero for a free block.
    std::uint32_t block = 0;
    friend auto operator<=>(const Candidate&, const Candidate&) = default;
  };

  void take_in_freed();
  void scan(const Uses& own);
  std::optional<Found> try_claim(const Candidate& candidate, std::uint8_t member, bool is_picky);

  protocol::CacheIndex index_;
  std::vector<Candidate> candidates_;  // The next is the last.
  std::uint64_t freed_seen_ = 0;
};

}  // namespace tensorshm::cache
