#include "cache/blocks.hpp"

#include <algorithm>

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
  if (--pin_counts_[block] != 0) return;
  record(block).pins[member_ / 64].clear_bits(protocol::pin_bit(member_));
  if (BlockState::of(record(block).state.load()).phase == BlockPhase::free)
    index_.note_freed(block);
}

// Another member's unfinished block does not count, since that member may be stopped for good.
bool Blocks::is_with(const Found& found, const IsAhead& has_flag) const {
  if (found.state.phase == BlockPhase::ready) return true;
  return found.state.writer == member_ &&
         has_flag(protocol::ticket_of(record(found.block).ticket.load()).flag);
}

Taking Blocks::begin(Keys keys, const IsAhead& is_ahead, const Held& held) const {
  Taking taking{keys, start_uses(keys.size())};
  if (held.direction == Direction::get) return taking;
  // All that are present are used first, so that none of them is evicted for another.
  table_.walk(keys, [&](std::size_t position, const Key& key) {
    if (const auto found = table_.find(key, [&](auto& it) { return is_with(it, is_ahead); })) {
      record(found->block).last_use.store(taking.uses.of(position));
    } else {
      taking.absent.push_back(position);
    }
    return true;
  });
  return taking;
}

bool Blocks::take(Taking& taking, std::size_t most, Held& held) {
  return held.direction == Direction::put ? reserve(taking, most, held) : pin(taking, most, held);
}

bool Blocks::pin(Taking& taking, std::size_t most, Held& held) {
  pin_counts_.resize(index_.blocks().size());
  held.blocks.reserve(taking.keys.size());
  const Keys rest = taking.keys.subspan(taking.done);
  const Keys part = rest.first(std::min(most, rest.size()));
  std::uint64_t hits = 0;
  const std::size_t pinned = table_.walk(part, [&](std::size_t /*in_part*/, const Key& key) {
    const auto found = table_.find(key, [&](const Found& it) { return try_pin(it); });
    if (!found) return false;
    held.blocks.push_back({found->block, static_cast<std::uint32_t>(taking.done)});
    protocol::CacheWord& last_use = record(found->block).last_use;
    hits += (last_use.load() & Uses::matched) == 0 ? 1 : 0;
    last_use.store(taking.uses.of(taking.done++));
    return true;
  });
  count(hits, pinned < part.size() ? rest.size() - pinned : 0);
  return pinned == part.size() && pinned < rest.size();
}

bool Blocks::reserve(Taking& taking, std::size_t most, Held& held) {
  const IsAhead is_own = [&](std::uint32_t flag) { return flag == held.ticket.flag; };
  held.blocks.reserve(taking.absent.size());
  for (; most != 0 && taking.done < taking.absent.size(); --most) {
    const std::uint32_t position = taking.absent[taking.done++];
    const std::string_view bytes = taking.keys[position];
    const Key key = table_.key_of(bytes);
    if (table_.find(key, [&](auto& it) { return is_with(it, is_own); })) continue;  // It is twice.
    const std::optional<Found> claimed = victims_.claim(member_, taking.uses);
    if (!claimed) return false;
    BlockRecord& block = record(claimed->block);
    key.write_to(block);
    block.ticket.store(protocol::word_of(held.ticket));
    block.last_use.store(taking.uses.of(position));
    block.state.store(claimed->state.in(BlockPhase::writing).word());
    if (!table_.insert(key, *claimed)) {
      block.state.store(claimed->state.in(BlockPhase::free).word());
      index_.note_freed(claimed->block);
      return false;
    }
    held.blocks.push_back({claimed->block, position});
    // Of two that insert a key and then look, at least one sees the other.
    if (table_.find(key, [&](const Found& it) { return it.block != claimed->block; }))
      held.contested.emplace_back(bytes);
  }
  return taking.done < taking.absent.size();
}

void Blocks::drop(std::uint32_t block) const {
  for (;;) {
    const BlockState state = index_.settle(record(block));
    if (!state.has_key() || record(block).change(state, state.dropped())) return;
  }
}

void Blocks::discard(const Held& held) const {
  if (held.direction == Direction::get) return;
  for (const Held::Block& block : held.blocks) drop(block.number);
}

// The first whole block stays, so two that do this at once agree. A failed change starts over.
void Blocks::drop_twins(const Key& key) const {
  for (std::optional<Found> kept; (kept = table_.find_ready(key));) {
    const auto twin = table_.find(key, [&](const Found& it) { return it.block != kept->block; });
    if (!twin) return;
    const bool is_whole = twin->state.phase == BlockPhase::ready;
    if (is_whole && table_.find_ready(key).value_or(*twin).block != kept->block) continue;
    if (record(twin->block).change(twin->state, twin->state.dropped()) && is_whole)
      index_.note_freed(twin->block);
  }
}

void Blocks::release(const Held& held) {
  if (held.direction == Direction::get) {
    for (const Held::Block& block : held.blocks) unpin(block.number);
    return;
  }
  for (const Held::Block& own : held.blocks) {
    BlockRecord& block = record(own.number);
    // One that was whole may have been evicted since, and be a part of a later transfer.
    const BlockState state = index_.settle(block);
    if (state.phase == BlockPhase::discarded && state.writer == member_ &&
        block.ticket.load() == protocol::word_of(held.ticket)) {
      block.state.store(state.in(BlockPhase::free).word());
      index_.note_freed(own.number);
    }
  }
  for (const std::string& key : held.contested) drop_twins(table_.key_of(key));
}

void Blocks::clear() const {
  for (std::uint32_t block = 0; block < index_.blocks().size(); ++block) drop(block);
  index_.header().freed_count.add(protocol::CacheHeader::many_freed);
}

}  // namespace tensorshm::cache
