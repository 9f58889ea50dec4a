#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache/victims.hpp"

namespace tensorshm::cache {

/// The blocks that one put or get holds.
struct Held {
  struct Block {
    std::uint32_t number = 0;
    std::uint32_t position = 0;  ///< Of its key in the call.
  };

  std::vector<Block> blocks{};
  /// Of a put: each block's key. A get has none, and has its blocks pinned.
  std::vector<std::string> keys{};
  protocol::Ticket ticket{};
};

/// One member's use of a cache's index. It does no I/O. Any thread may call match(), and one at a
/// time the rest.
class Blocks {
 public:
  /// Whether the member's transfer with that flag comes before this one in its stream.
  using IsAhead = std::function<bool(std::uint32_t flag)>;

  Blocks(const protocol::CacheIndex& index, std::uint64_t seed, std::uint8_t member)
      : index_(index), table_(index, seed), victims_(index), member_(member) {}

  std::size_t match(Keys keys) const;
  /// Pins the leading keys that are present.
  void pin(Keys keys, Held& held);
  /// Takes blocks for the keys that are absent. They are whole once `held.ticket` is finished.
  void reserve(Keys keys, const IsAhead& is_ahead, Held& held);
  /// For a put that has failed: its blocks never become visible.
  void discard(const Held& held) const;
  /// Once nothing reads or writes them any more.
  void release(const Held& held);
  void clear() const;

 private:
  protocol::BlockRecord& record(std::uint32_t block) const { return index_.blocks()[block]; }
  Uses start_uses(std::size_t count) const;
  void count(std::uint64_t hits, std::uint64_t misses) const;
  bool try_pin(const Found& found);
  void unpin(std::uint32_t block);
  void drop(std::uint32_t block) const;
  void drop_twins(const Key& key) const;

  protocol::CacheIndex index_;
  Table table_;
  Victims victims_;
  std::uint8_t member_;
  std::unordered_map<std::uint32_t, std::uint32_t> pin_counts_;
};

}  // namespace tensorshm::cache
