#include "protocol/cache_index.hpp"

#include <algorithm>
#include <bit>

#include "core/shape.hpp"

namespace tensorshm::protocol {
namespace {

constexpr std::uint64_t slots_in_a_line = 8;
constexpr std::uint64_t cache_header_bytes = round_up(sizeof(CacheHeader), sizeof(BlockRecord));

// At most a quarter are in use, so nearly every key is in its first line.
std::uint64_t first_slots(std::uint32_t blocks) {
  return std::bit_ceil(std::max(std::uint64_t{blocks} * 4, slots_in_a_line));
}

}  // namespace

bool BlockRecord::is_pinned() const {
  return std::ranges::any_of(pins, [](const CacheWord& word) { return word.load() != 0; });
}

std::uint64_t CacheIndex::size_bytes(std::uint32_t blocks) {
  return cache_header_bytes + blocks * sizeof(BlockRecord) +
         (first_slots(blocks) + probe_slots) * sizeof(CacheWord);
}

CacheIndex::CacheIndex(std::span<std::byte> memory, std::uint32_t blocks)
    : header_(reinterpret_cast<CacheHeader*>(memory.data())),
      blocks_(reinterpret_cast<BlockRecord*>(&memory[cache_header_bytes]), blocks),
      table_(reinterpret_cast<CacheWord*>(blocks_.data() + blocks)),
      first_slot_mask_(first_slots(blocks) - slots_in_a_line) {}

BlockState CacheIndex::settle_writing(BlockRecord& block) const {
  for (;;) {
    const BlockState state = BlockState::of(block.state.load());
    if (state.phase != BlockPhase::writing) return state;
    if (!is_finished(state.writer, ticket_of(block.ticket.load()))) return state;
    block.change(state, state.in(BlockPhase::ready));
  }
}

std::uint64_t CacheIndex::count_ready() const {
  return std::ranges::count_if(
      blocks_, [this](BlockRecord& block) { return settle(block).phase == BlockPhase::ready; });
}

void CacheIndex::note_freed(std::uint32_t block) const {
  header_->freed[header_->freed_count.add(1) % header_->freed.size()].store(block);
}

void CacheIndex::drop_pins(std::uint8_t member) const {
  for (BlockRecord& block : blocks_) {
    CacheWord& pins = block.pins[member / 64];
    if ((pins.load() & pin_bit(member)) != 0) pins.clear_bits(pin_bit(member));
  }
  header_->freed_count.add(CacheHeader::many_freed);
}

void CacheIndex::free_unfinished(std::uint8_t member) const {
  for (BlockRecord& block : blocks_) {
    for (BlockState state = settle(block); state.is_with_writer() && state.writer == member;
         state = settle(block)) {
      block.change(state, state.in(BlockPhase::free));
    }
  }
  header_->freed_count.add(CacheHeader::many_freed);
  header_->activity[member].store(CacheActivity::none);
}

}  // namespace tensorshm::protocol
