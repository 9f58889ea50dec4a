#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cache/victims.hpp"

namespace tensorshm::cache {

enum class Direction : std::uint8_t { put, get };

/// The blocks that one put or get holds. A get has them pinned.
struct Held {
  struct Block {
    std::uint32_t number = 0;
    std::uint32_t position = 0;  ///< Of its key in the call.
  };

  Direction direction = Direction::get;
  /// A put's blocks are whole once it is finished.
  protocol::Ticket ticket{};
  std::vector<Block> blocks{};
  std::vector<std::string> contested{};  ///< The keys that another put was writing too.
};

/// A call whose blocks are taken a part at a time, so that the copy can start early.
struct Taking {
  Keys keys;
  Uses uses;
  std::vector<std::uint32_t> absent{};  ///< The positions of a put's keys that need a block.
  std::size_t done = 0;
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
  /// A put passes over the keys that are present, or will be when its stream gets there.
  Taking begin(Keys keys, const IsAhead& is_ahead, const Held& held) const;
  /// Takes the blocks of up to `most` more keys, and says whether there may be further ones. A get
  /// ends at the first key that is absent, and a put when no block can be had.
  bool take(Taking& taking, std::size_t most, Held& held);
  /// For a put that has failed: its blocks never become visible.
  void discard(const Held& held) const;
  /// Once nothing reads or writes them any more.
  void release(const Held& held);
  void clear() const;

 private:
  protocol::BlockRecord& record(std::uint32_t block) const { return index_.blocks()[block]; }
  Uses start_uses(std::size_t count) const;
  void count(std::uint64_t hits, std::uint64_t misses) const;
  bool pin(Taking& taking, std::size_t most, Held& held);
  bool reserve(Taking& taking, std::size_t most, Held& held);
  bool is_with(const Found& found, const IsAhead& has_flag) const;
  bool try_pin(const Found& found);
  void unpin(std::uint32_t block);
  void drop(std::uint32_t block) const;
  void drop_twins(const Key& key) const;

  protocol::CacheIndex index_;
  Table table_;
  Victims victims_;
  std::uint8_t member_;
  std::vector<std::uint32_t> pin_counts_;  // By block, from the first get on.
};

}  // namespace tensorshm::cache
