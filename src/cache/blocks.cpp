#include "cache/blocks.hpp"

namespace tensorshm::cache {

using protocol::BlockPhase;
using protocol::BlockRecord;
using protocol::BlockState;

Uses Blocks::start_uses(std::size_t count) const {
  return {index_.header().clock.add(count), count};
}

void Blocks::count(std::uint64_t hits, std::uint64_t misses) const {
  if (hits != 0) index_.header().hits.add(hits);
  if (misses != 0) index_.header().misses.add(misses);
}

std::size_t Blocks::match(Keys keys) const {
  const Uses uses = start_uses(keys.size());
  const std::size_t present = table_.walk(keys, [&](std::size_t position, const Key& key) {
    const std::optional<Found> found = table_.find_ready(key);
    if (found) record(found->block).last_use.store(uses.of(position) | Uses::matched);
    return found.has_value();
  });
  count(present, keys.size() - present);
  return present;
}

bool Blocks::try_pin(const Found& found) {
  if (found.state.phase != BlockPhase::ready) return false;
  BlockRecord& block = record(found.block);
  if (pin_counts_[found.block]++ == 0)
    block.pins[member_ / 64].set_bits(protocol::pin_bit(member_));
  if (block.state.load() == found.state.word()) return true;
  unpin(found.block);
  return false;
}

void Blocks::unpin(std::uint32_t block) {
  const auto pins = pin_counts_.find(block);
  if (--pins->second != 0) return;
  pin_counts_.erase(pins);
  record(block).pins[member_ / 64].clear_bits(protocol::pin_bit(member_));
  if (BlockState::of(record(block).state.load()).phase == BlockPhase::free)
    index_.note_freed(block);
}

void Blocks::pin(Keys keys, Held& held) {
  const Uses uses = start_uses(keys.size());
  std::uint64_t hits = 0;
  held.blocks.reserve(keys.size());
  table_.walk(keys, [&](std::size_t position, const Key& key) {
    const std::optional<Found> found =
        table_.find(key, [&](const Found& it) { return try_pin(it); });
    if (!found) return false;
    held.blocks.push_back({found->block, static_cast<std::uint32_t>(position)});
    protocol::CacheWord& last_use = record(found->block).last_use;
    hits += (last_use.load() & Uses::matched) == 0 ? 1 : 0;
    last_use.store(uses.of(position));
    return true;
  });
  count(hits, keys.size() - held.blocks.size());
}

void Blocks::reserve(Keys keys, const IsAhead& is_ahead, Held& held) {
  const Uses uses = start_uses(keys.size());
  // Another member's unfinished block does not count, since that member may be stopped for good.
  const auto will_be_there = [&](const Found& it) {
    if (it.state.phase == BlockPhase::ready) return true;
    const std::uint32_t flag = protocol::ticket_of(record(it.block).ticket.load()).flag;
    return it.state.writer == member_ && (flag == held.ticket.flag || is_ahead(flag));
  };
  // All that are present are used first, so that none of them is evicted for another.
  std::vector<std::uint32_t> absent;
  table_.walk(keys, [&](std::size_t position, const Key& key) {
    if (const std::optional<Found> found = table_.find(key, will_be_there)) {
      record(found->block).last_use.store(uses.of(position));
    } else {
      absent.push_back(position);
    }
    return true;
  });
  for (const std::uint32_t position : absent) {
    const Key key = table_.key_of(keys[position]);
    if (table_.find(key, will_be_there)) continue;  // The call has it twice.
    const std::optional<Found> claimed = victims_.claim(member_, uses);
    if (!claimed) return;
    BlockRecord& block = record(claimed->block);
    key.write_to(block);
    block.ticket.store(protocol::word_of(held.ticket));
    block.last_use.store(uses.of(position));
    block.state.store(claimed->state.in(BlockPhase::writing).word());
    if (!table_.insert(key, *claimed)) {
      block.state.store(claimed->state.in(BlockPhase::free).word());
      return index_.note_freed(claimed->block);
    }
    held.blocks.push_back({claimed->block, position});
    held.keys.emplace_back(keys[position]);
  }
}

// Whoever has it pinned or is writing it goes on.
void Blocks::drop(std::uint32_t block) const {
  for (;;) {
    const BlockState state = index_.settle(record(block));
    if (!state.has_key()) return;
    const bool is_whole = state.phase == BlockPhase::ready;
    if (record(block).change(state, state.in(is_whole ? BlockPhase::free : BlockPhase::discarded)))
      return;
  }
}

void Blocks::discard(const Held& held) const {
  if (held.keys.empty()) return;
  for (const Held::Block& block : held.blocks) drop(block.number);
}

// Of the members that wrote one key at the same time, the last to finish sees all their blocks.
void Blocks::drop_twins(const Key& key) const {
  std::optional<std::uint32_t> first;
  table_.find(key, [&](const Found& it) {
    if (it.state.phase != BlockPhase::ready) return false;
    if (!first) first = it.block;
    if (it.block != first && record(it.block).change(it.state, it.state.in(BlockPhase::free)))
      index_.note_freed(it.block);
    return false;
  });
}

void Blocks::release(const Held& held) {
  if (held.keys.empty()) {
    for (const Held::Block& block : held.blocks) unpin(block.number);
    return;
  }
  for (std::size_t i = 0; i < held.blocks.size(); ++i) {
    BlockRecord& block = record(held.blocks[i].number);
    // One that was whole may have been evicted since, and be a part of a later transfer.
    const BlockState state = index_.settle(block);
    if (state.phase == BlockPhase::discarded && state.writer == member_ &&
        block.ticket.load() == protocol::word_of(held.ticket)) {
      block.state.store(state.in(BlockPhase::free).word());
      index_.note_freed(held.blocks[i].number);
    }
    drop_twins(table_.key_of(held.keys[i]));
  }
}

void Blocks::clear() const {
  for (std::uint32_t block = 0; block < index_.blocks().size(); ++block) drop(block);
  index_.header().freed_count.add(protocol::CacheHeader::many_freed);
}

}  // namespace tensorshm::cache
