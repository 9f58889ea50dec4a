// The pool's slow path: getting a block that no free list has, and giving segments back.

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "memory/pool/core.hpp"
#include "memory/publications.hpp"
#include "memory/release.hpp"
#include "os/process.hpp"

namespace tensorshm::detail {
namespace {

constexpr std::uint64_t mebibyte = 1 << 20;

/// Readers pay for each segment that they map, so segments grow with the pool, by a fortieth of it.
/// They are multiples of the request, since a model asks for the same sizes again and again.
std::uint64_t preferred_segment_bytes(std::uint64_t bytes, std::uint64_t reserved_bytes) {
  if (bytes <= small_block_bytes) return std::min(reserved_bytes / 200, 32 * mebibyte) + 1;
  const std::uint64_t least = bytes < 10 * mebibyte ? 20 * mebibyte : bytes;
  return std::max(least, reserved_bytes / 40 / bytes * bytes);
}

template <class Work>
decltype(auto) unlocked(std::unique_lock<std::mutex>& lock, const Work& work) {
  struct Relock {
    ~Relock() { lock.lock(); }
    std::unique_lock<std::mutex>& lock;
  };
  lock.unlock();
  const Relock relock{lock};
  return work();
}

}  // namespace

template <class Work>
void PoolCore::holding_blocks(Lock& lock, const Work& work) {
  struct Step {
    ~Step() {
      --pool.slow_steps_;
      pool.slow_step_done_.notify_all();
    }
    PoolCore& pool;
  };
  ++slow_steps_;
  const Step step{*this};
  unlocked(lock, work);
}

Block* PoolCore::supply(Lock& lock, Queue& queue, std::uint64_t bytes, BlockUser user,
                        bool capturing) {
  const bool small = bytes <= small_block_bytes;
  const std::uint64_t least = round_up(bytes, backend_.memory().granularity_bytes());
  for (;;) {
    if (Block* block = find_freed(lock, queue, bytes, user, capturing)) return block;
    if (stats_.retired_bytes != 0) release_unused(lock, true);
    const std::uint64_t preferred =
        round_up(std::max(bytes, preferred_segment_bytes(bytes, stats_.reserved_bytes)),
                 std::max(backend_.memory().granularity_bytes(), 2 * mebibyte));
    if (try_to_grow(lock, preferred, small) || try_to_grow(lock, least, small)) break;
    if (Block* block = squeeze(lock, queue, bytes, user, capturing)) return block;
    if (slow_steps_ == 0) {
      grow(lock, least, small);
      break;
    }
    slow_step_done_.wait(lock, [this] { return slow_steps_ == 0; });
  }
  return best_fit(queue, bytes);
}

Block* PoolCore::find_freed(Lock& lock, Queue& queue, std::uint64_t bytes, BlockUser user,
                            bool capturing) {
  collect_finished();
  if (Block* block = best_fit(queue, bytes)) return block;
  // This may free a framework's tensors, which must not happen inside its allocator.
  if (user != BlockUser::framework) unlocked(lock, release_unheld_publications);
  collect_finished();
  blocks_.move_all(queue.free, queue.free);  // Joins them with their idle neighbours.
  if (Block* block = best_fit(queue, bytes)) return block;

  // For blocks with no mark, waiting for the GPU is better than reserving their memory again,
  // except that a few streams may each keep small blocks of their own.
  const bool worth_taking = bytes > small_block_bytes || streams_share_;
  const auto has_unmarked_fit = [&](const auto& item) {
    return !item.second.marked() && item.second.free.best_fit(bytes) != nullptr;
  };
  if (!capturing && (unordered_.best_fit(bytes) != nullptr ||
                     (worth_taking && std::ranges::any_of(queues_, has_unmarked_fit)))) {
    streams_share_ = true;
    settle(lock);
  }
  return best_fit(queue, bytes);
}

/// With no room to grow: takes any block at any cost, or else gives back all that is unused.
Block* PoolCore::squeeze(Lock& lock, Queue& queue, std::uint64_t bytes, BlockUser user,
                         bool capturing) {
  if (queues_.size() > 1) streams_share_ = true;
  if (!capturing) borrow_from_other_streams(queue);
  if (Block* block = queue.free.any_fit(bytes)) return block;
  if (user != BlockUser::framework) {
    unlocked(lock, [] {
      finish_releases();  // Of this process's own leases.
      release_unheld_publications();
    });
  }
  settle(lock);
  if (Block* block = blocks_.idle.any_fit(bytes)) return block;
  release_unused(lock, false);
  return blocks_.idle.any_fit(bytes);
}

void PoolCore::collect_finished() {
  std::erase_if(pending_, [this](const Pending& pending) {
    if (!std::ranges::all_of(pending.marks, &Event::reached)) return false;
    blocks_.give(pending.block, blocks_.idle);
    return true;
  });
  for (auto& [id, queue] : queues_) {
    if (!queue.free.empty() && queue.marked() && queue.mark.reached()) {
      blocks_.move_all(queue.free, blocks_.idle);
    }
  }
}

// The stream waits on the GPU, and the host does not.
void PoolCore::borrow_from_other_streams(Queue& queue) {
  for (auto& [id, other] : queues_) {
    if (&other == &queue || other.free.empty() || !other.marked()) continue;
    other.mark.wait_event(queue.stream);
    queue.mark.record(queue.stream);
    blocks_.move_all(other.free, queue.free);
  }
}

/// Makes every freed block idle, waiting for the GPU if need be.
void PoolCore::settle(Lock& lock) {
  collect_finished();
  std::vector<Block*> waiting;
  for (const Pending& pending : pending_) waiting.push_back(pending.block);
  pending_.clear();
  blocks_.take_all(unordered_, waiting);
  for (auto& [id, queue] : queues_) {
    blocks_.take_all(queue.free, waiting);
    queue.covered_frees = queue.unmarked_frees;
  }
  if (waiting.empty()) return;
  try {
    holding_blocks(lock, [this] { drain_now(backend_); });
  } catch (...) {
    for (Block* block : waiting) blocks_.give(block, unordered_, false);
    throw;
  }
  for (Block* block : waiting) blocks_.give(block, blocks_.idle);
}

bool PoolCore::fits_limit(std::uint64_t more_bytes) const {
  return !options_.max_bytes ||
         stats_.reserved_bytes + growing_bytes_ + more_bytes <= *options_.max_bytes;
}

bool PoolCore::try_to_grow(Lock& lock, std::uint64_t bytes, bool small) {
  if (!fits_limit(bytes)) return false;
  try {
    grow(lock, bytes, small);
    return true;
  } catch (const OutOfMemory&) {
    return false;
  }
}

void PoolCore::grow(Lock& lock, std::uint64_t bytes, bool small) {
  if (!fits_limit(bytes)) {
    fail<OutOfMemory>(
        "cannot reserve {} more: the pool has max_bytes={}, and of its {}, {} are in use or held "
        "by readers; free some blocks, or raise the limit",
        format_bytes(bytes), *options_.max_bytes, format_bytes(stats_.reserved_bytes),
        format_bytes(stats_.allocated_bytes));
  }
  const auto memory = std::make_shared<SharedSegment>();
  memory->region = {os::random_id(), backend_.device().kind, backend_.uuid(), bytes, bytes};
  growing_bytes_ += bytes;
  try {
    holding_blocks(lock, [&] {
      memory->mapping = Mapping::create(backend_, memory->region, memory->fds);
      Mapping::seal(memory->mapping, memory->fds, true);
    });
  } catch (...) {
    growing_bytes_ -= bytes;
    throw;
  }
  growing_bytes_ -= bytes;
  std::byte* base = memory->mapping->range().data();
  PoolSegment& segment = segments_[base];
  segment = {memory, blocks_.add_segment(&segment, base, bytes, small)};
  stats_.reserved_bytes += bytes;
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, stats_.reserved_bytes);
}

/// Gives back the segments whose blocks are all idle or retired.
std::uint64_t PoolCore::release_unused(Lock& lock, bool only_with_retired) {
  std::vector<std::shared_ptr<const SharedSegment>> quiet;
  std::vector<std::shared_ptr<const SharedSegment>> maybe_in_use;
  const std::uint64_t before_bytes = stats_.reserved_bytes;
  std::erase_if(segments_, [&](const auto& item) {
    const PoolSegment& segment = item.second;
    std::uint64_t retired_bytes = 0;
    for (const Block* block = segment.first; block != nullptr; block = block->after) {
      if (block->list == &blocks_.idle) continue;
      if (!block->use.retired || block->use.captured) return false;
      retired_bytes += block->bytes;
    }
    if (only_with_retired && retired_bytes == 0) return false;
    (retired_bytes != 0 && is_gpu_ ? maybe_in_use : quiet).push_back(segment.memory);
    stats_.retired_bytes -= retired_bytes;
    stats_.reserved_bytes -= segment.memory->region.bytes;
    blocks_.remove_segment(segment.first);
    return true;
  });
  const std::uint64_t released_bytes = before_bytes - stats_.reserved_bytes;
  if (released_bytes == 0) return 0;
  holding_blocks(lock, [&] {
    if (!quiet.empty()) drain_peers_now(backend_);  // No free list knows of their streams.
    quiet.clear();
    for (auto& memory : maybe_in_use) {
      release_after_work({&backend_}, {},
                         std::const_pointer_cast<SharedSegment>(std::move(memory)));
    }
  });
  return released_bytes;
}

std::uint64_t PoolCore::trim() {
  Lock lock = enter();
  settle(lock);
  return release_unused(lock, false);
}

}  // namespace tensorshm::detail
