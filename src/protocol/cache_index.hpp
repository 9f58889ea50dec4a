#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "os/shared_word.hpp"

// The memory that a cache's members and the daemon share. It has no lock, and each change takes
// effect in one write, so a member that is killed or stopped anywhere holds up no other.

namespace tensorshm::protocol {

inline constexpr std::uint32_t first_cache_layout = 1;
inline constexpr std::uint32_t newest_cache_layout = 1;

inline constexpr std::size_t max_cache_key_bytes = 64;
inline constexpr std::uint32_t max_cache_blocks = 1 << 24;
inline constexpr std::uint64_t max_cache_block_bytes = std::uint64_t{2} << 30;
inline constexpr std::uint32_t max_cache_members = 256;
/// Of one member, at a time.
inline constexpr std::uint32_t max_cache_transfers = 512;

using CacheWord = os::SharedWord<std::uint64_t>;

enum class BlockPhase : std::uint8_t {
  free,       ///< Readers may still have it pinned.
  claimed,    ///< Its writer is giving it a key.
  writing,    ///< It is whole once its ticket is finished.
  ready,      ///< Anybody who sees that ticket finished says so.
  discarded,  ///< It is still being written, and will then be free.
};

/// One word, so that a compare-and-swap changes a block only if nobody else has.
struct BlockState {
  static BlockState of(std::uint64_t word) {
    return {static_cast<BlockPhase>(word & 0xFF), static_cast<std::uint8_t>(word >> 8), word >> 16};
  }
  std::uint64_t word() const {
    return generation << 16 | std::uint64_t{writer} << 8 | static_cast<std::uint64_t>(phase);
  }
  BlockState in(BlockPhase next) const { return {next, writer, generation}; }
  /// Whoever has the block pinned or is writing it goes on.
  BlockState dropped() const {
    return in(phase == BlockPhase::ready ? BlockPhase::free : BlockPhase::discarded);
  }
  bool has_key() const { return phase == BlockPhase::writing || phase == BlockPhase::ready; }
  bool is_with_writer() const { return phase != BlockPhase::free && phase != BlockPhase::ready; }

  BlockPhase phase = BlockPhase::free;
  std::uint8_t writer = 0;
  std::uint64_t generation = 0;  ///< It grows with each claim.
};

/// One put or get. It is finished once its member's stream has written `value` to that flag.
struct Ticket {
  std::uint32_t flag = 0;
  std::uint32_t value = 0;
};

/// A lookup of a key of up to 40 bytes touches only the first line.
struct alignas(128) BlockRecord {
  bool change(BlockState from, BlockState to) { return state.replace(from.word(), to.word()); }
  bool is_pinned() const;

  CacheWord state;
  CacheWord last_use;
  CacheWord key_bytes;
  std::array<CacheWord, max_cache_key_bytes / 8> key;
  CacheWord ticket;
  /// A bit for each member, which only that member sets.
  std::array<CacheWord, max_cache_members / 64> pins;
};
static_assert(sizeof(BlockRecord) == 128);

/// What the daemon must undo when a member ends.
enum class CacheActivity : std::uint32_t { none, on_host, on_gpu };

struct CacheHeader {
  /// More freed blocks than `freed` has room for.
  static constexpr std::uint64_t many_freed = 257;

  /// They come first, as GPUs are given these pages.
  std::array<std::array<os::SharedWord<std::uint32_t>, max_cache_transfers>, max_cache_members>
      flags;
  std::array<os::SharedWord<CacheActivity>, max_cache_members> activity;
  alignas(64) CacheWord removed;
  alignas(64) CacheWord clock;  ///< It counts the uses of keys.
  CacheWord hits;
  CacheWord misses;
  CacheWord evictions;
  /// The latest blocks to become free, so that no writer evicts another in their place.
  alignas(64) CacheWord freed_count;
  std::array<CacheWord, many_freed - 1> freed;
};

/// A view of that memory: the header, a record for each block, and the hash table.
class CacheIndex {
 public:
  /// A key is in one of so many slots from its first, which starts a line.
  static constexpr std::uint64_t probe_slots = 64;

  static std::uint64_t size_bytes(std::uint32_t blocks);
  CacheIndex(std::span<std::byte> memory, std::uint32_t blocks);

  CacheHeader& header() const { return *header_; }
  std::span<BlockRecord> blocks() const { return blocks_; }
  /// The slots in which a key with this hash may be.
  std::span<CacheWord> slots_for(std::uint64_t hash) const {
    return {table_ + (hash & first_slot_mask_), probe_slots};
  }

  os::SharedWord<std::uint32_t>& flag(std::uint8_t member, Ticket ticket) const {
    return header_->flags[member][ticket.flag % max_cache_transfers];
  }
  bool is_finished(std::uint8_t member, Ticket ticket) const {
    return static_cast<std::int32_t>(flag(member, ticket).load() - ticket.value) >= 0;
  }
  /// The block's state, after making it ready if it has become whole.
  BlockState settle(BlockRecord& block) const {
    const BlockState state = BlockState::of(block.state.load());
    return state.phase == BlockPhase::writing ? settle_writing(block) : state;
  }
  std::uint64_t count_ready() const;
  void note_freed(std::uint32_t block) const;

  // For a member that has ended. Both can be repeated.
  void drop_pins(std::uint8_t member) const;
  /// Only once its GPU has stopped too.
  void free_unfinished(std::uint8_t member) const;

 private:
  BlockState settle_writing(BlockRecord& block) const;

  CacheHeader* header_;
  std::span<BlockRecord> blocks_;
  CacheWord* table_;
  std::uint64_t first_slot_mask_;
};

constexpr std::uint64_t pin_bit(std::uint8_t member) { return std::uint64_t{1} << member % 64; }
constexpr std::uint64_t word_of(Ticket ticket) {
  return std::uint64_t{ticket.flag} << 32 | ticket.value;
}
constexpr Ticket ticket_of(std::uint64_t word) {
  return {static_cast<std::uint32_t>(word >> 32), static_cast<std::uint32_t>(word)};
}

}  // namespace tensorshm::protocol
