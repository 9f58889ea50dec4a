#pragma once

#include <array>
#include <optional>

#include "cache/key.hpp"
#include "os/prefetch.hpp"

namespace tensorshm::cache {

/// A block, as it was when somebody looked.
struct Found {
  std::uint32_t block = 0;
  protocol::BlockState state;
};

/// The hash table from keys to blocks. A slot is only a hint, and the block's record decides. So
/// nothing is ever taken out: a slot whose block has moved on is there for the next key to take.
class Table {
 public:
  Table(const protocol::CacheIndex& index, std::uint64_t seed) : index_(index), seed_(seed) {}

  Key key_of(std::string_view bytes) const { return {bytes, seed_}; }

  /// The first block with the key, whole or being written, for which `accept(Found)` holds.
  template <class Accept>
  std::optional<Found> find(const Key& key, const Accept& accept) const {
    for (const protocol::CacheWord& slot : index_.slots_for(key.hash())) {
      const std::uint64_t hint = slot.load();
      if (hint == 0) break;
      if (!is_for(key, hint)) continue;
      protocol::BlockRecord& record = index_.blocks()[block_in(hint)];
      const Found found{block_in(hint), index_.settle(record)};
      if (!found.state.has_key() || !key.is_in(record)) continue;
      const auto after = protocol::BlockState::of(record.state.load());
      if (after.generation == found.state.generation && accept(found)) return found;
    }
    return std::nullopt;
  }
  std::optional<Found> find_ready(const Key& key) const {
    return find(key, [](const Found& it) { return it.state.phase == protocol::BlockPhase::ready; });
  }

  /// False if all of the key's slots are taken, which takes keys that were made to collide.
  bool insert(const Key& key, const Found& found) const {
    const std::uint64_t own = (key.hash() & tag_mask) |
                              (found.state.generation << 32 & generation_mask) | (found.block + 1);
    for (protocol::CacheWord& slot : index_.slots_for(key.hash())) {
      if (const std::uint64_t hint = slot.load(); is_stale(hint) && slot.replace(hint, own))
        return true;
    }
    return false;
  }

  /// Calls `visit(position, Key)` in order until it says false, and returns how often it said true.
  /// A key costs two reads from main memory, so those of later keys are begun early.
  template <class Visit>
  std::size_t walk(Keys keys, const Visit& visit) const {
    constexpr std::size_t lead = 16;
    std::array<Key, 4 * lead> ahead;
    const auto at = [&](std::size_t position) -> Key& { return ahead[position % ahead.size()]; };
    for (std::size_t next = 0; next < keys.size() + 2 * lead; ++next) {
      if (next < keys.size()) {
        at(next) = key_of(keys[next]);
        os::prefetch_to_read(index_.slots_for(at(next).hash()).data());
      }
      if (next >= lead && next - lead < keys.size()) prefetch_record(at(next - lead));
      if (next >= 2 * lead && !visit(next - 2 * lead, at(next - 2 * lead))) return next - 2 * lead;
    }
    return keys.size();
  }

 private:
  // A slot has a part of the hash, a part of the block's generation, and the block's number plus 1.
  static constexpr std::uint64_t tag_mask = std::uint64_t{0xFFFF} << 48;
  static constexpr std::uint64_t generation_mask = std::uint64_t{0xFFFF} << 32;

  static std::uint32_t block_in(std::uint64_t hint) { return static_cast<std::uint32_t>(hint) - 1; }
  bool is_for(const Key& key, std::uint64_t hint) const {
    return ((hint ^ key.hash()) & tag_mask) == 0 && block_in(hint) < index_.blocks().size();
  }
  bool is_stale(std::uint64_t hint) const {
    if (block_in(hint) >= index_.blocks().size()) return true;
    const auto state = protocol::BlockState::of(index_.blocks()[block_in(hint)].state.load());
    return !state.has_key() || ((state.generation << 32 ^ hint) & generation_mask) != 0;
  }
  void prefetch_record(const Key& key) const {
    for (const protocol::CacheWord& slot : index_.slots_for(key.hash())) {
      const std::uint64_t hint = slot.load();
      if (hint == 0) return;
      if (is_for(key, hint)) return os::prefetch_to_write(&index_.blocks()[block_in(hint)]);
    }
  }

  protocol::CacheIndex index_;
  std::uint64_t seed_;
};

}  // namespace tensorshm::cache
