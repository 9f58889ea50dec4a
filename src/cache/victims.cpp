#include "cache/victims.hpp"

#include <algorithm>

namespace tensorshm::cache {

using protocol::BlockPhase;
using protocol::BlockRecord;
using protocol::BlockState;

std::optional<Found> Victims::claim(std::uint8_t member, const Uses& own) {
  take_in_freed();
  // Others may use every candidate before its turn comes, so the second pass takes it anyway.
  for (int scans = 0;;) {
    if (candidates_.empty()) {
      scan(own);
      ++scans;
      if (candidates_.empty()) return std::nullopt;
    }
    const Candidate candidate = candidates_.back();
    candidates_.pop_back();
    if (const std::optional<Found> found = try_claim(candidate, member, scans < 2)) return found;
  }
}

void Victims::take_in_freed() {
  const protocol::CacheHeader& header = index_.header();
  const std::uint64_t count = header.freed_count.load();
  if (count - freed_seen_ >= protocol::CacheHeader::many_freed) candidates_.clear();
  for (; freed_seen_ != count && !candidates_.empty(); ++freed_seen_) {
    const std::uint64_t block = header.freed[freed_seen_ % header.freed.size()].load();
    if (block < index_.blocks().size())
      candidates_.push_back({0, static_cast<std::uint32_t>(block)});
  }
}

void Victims::scan(const Uses& own) {
  const std::span<BlockRecord> blocks = index_.blocks();
  const std::size_t wanted = std::max<std::size_t>({blocks.size() / 8, own.count, 64});
  Candidate cutoff{~std::uint64_t{0}};
  const auto keep_oldest = [&] {
    if (candidates_.size() <= wanted) return;
    std::ranges::nth_element(candidates_, candidates_.begin() + static_cast<long>(wanted));
    cutoff = candidates_[wanted];
    candidates_.resize(wanted);
  };
  freed_seen_ = index_.header().freed_count.load();
  std::size_t free = 0;
  for (std::uint32_t block = 0; block < blocks.size() && free < wanted; ++block) {
    const BlockState state = index_.settle(blocks[block]);
    const Candidate it{state.phase == BlockPhase::free ? 0 : blocks[block].last_use.load(), block};
    if (it > cutoff || state.is_with_writer() || own.has(it.last_use) || blocks[block].is_pinned())
      continue;
    candidates_.push_back(it);
    free += it.last_use == 0 ? 1 : 0;
    if (candidates_.size() == 2 * wanted) keep_oldest();
  }
  if (free == wanted) std::erase_if(candidates_, [](auto& it) { return it.last_use != 0; });
  keep_oldest();
  // Free blocks come in order already.
  if (!std::ranges::is_sorted(candidates_)) std::ranges::sort(candidates_);
  std::ranges::reverse(candidates_);
}

std::optional<Found> Victims::try_claim(const Candidate& candidate, std::uint8_t member,
                                        bool is_picky) {
  BlockRecord& record = index_.blocks()[candidate.block];
  const BlockState old = BlockState::of(record.state.load());
  const bool evicts = old.phase == BlockPhase::ready;
  if (old.is_with_writer() || record.is_pinned()) return std::nullopt;
  if (evicts && is_picky && record.last_use.load() != candidate.last_use) return std::nullopt;
  const BlockState claimed{BlockPhase::claimed, member, old.generation + 1};
  if (!record.change(old, claimed)) return std::nullopt;
  if (evicts) index_.header().evictions.add(1);
  // A reader pins and then looks at the state, so at least one of the two sees the other.
  if (!record.is_pinned()) return Found{candidate.block, claimed};
  record.state.announce(claimed.in(BlockPhase::free).word());
  index_.note_freed(candidate.block);
  return std::nullopt;
}

}  // namespace tensorshm::cache
