#include "tiers/tail_stager.hpp"

#include <algorithm>
#include <cstring>

#include "memory/staging_buffer.hpp"
#include "os/process.hpp"

namespace tensorshm {
namespace {

constexpr std::size_t slot_count = 8;
constexpr std::uint64_t slot_bytes = 8 << 20;

}  // namespace

/// As staging buffers are, they are kept for the life of the process.
struct TailStager::Slots {
  std::mutex mutex;
  Range memory;
  bool is_pinned = false;
};

TailStager::TailStager(Backend& gpu, StreamRef stream, const std::byte* source, Range target,
                       bool helps)
    : gpu_(gpu),
      stream_(stream),
      source_(source),
      target_(target),
      kept_(os::process_wide<Slots>()),
      has_slots_(kept_.mutex, std::defer_lock),
      back_(target.size()) {
  if (!helps || os::processor_count() == 1 || !has_slots_.try_lock()) return;
  if (kept_.memory.empty()) kept_.memory = allocate_for_pinning(slot_count * slot_bytes);
  slots_.resize(slot_count);
  while (arrivals_.size() < slot_count) arrivals_.emplace_back(gpu);
  try {
    thread_ = os::start_thread("tensorshm-copy", [this] { fill(); });
  } catch (const Error&) {
    // The owner does what it would have.
  }
}

std::uint64_t TailStager::claim_up_to(std::uint64_t end) {
  const std::lock_guard lock(mutex_);
  front_ = std::min(end, back_);
  return front_;
}

void TailStager::fill() {
  for (std::unique_lock lock(mutex_); front_ < back_;) {
    const auto slot = std::ranges::find(slots_, Slot::State::free, &Slot::state);
    if (slot == slots_.end()) {
      freed_.wait(lock);
      continue;
    }
    const std::uint64_t start = std::max(front_, (back_ - 1) / slot_bytes * slot_bytes);
    *slot = {Slot::State::filling, start, std::exchange(back_, start) - start};
    const Slot mine = *slot;
    lock.unlock();
    std::memcpy(&kept_.memory[(slot - slots_.begin()) * slot_bytes], source_ + start, mine.bytes);
    lock.lock();
    slot->state = Slot::State::full;
  }
}

void TailStager::send() {
  const std::lock_guard lock(mutex_);
  if (slots_.empty()) return;
  if (!kept_.is_pinned) {
    // By then the thread has made the pages, which takes ten times as long as pinning them.
    const auto is_full = [](const Slot& it) { return it.state == Slot::State::full; };
    if (thread_.joinable() && !std::ranges::all_of(slots_, is_full)) return;
    gpu_.memory().pin(kept_.memory, Access::write);
    kept_.is_pinned = true;
  }
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (slot.state == Slot::State::full) {
      gpu_.kernels().copy(stream_, &target_[slot.offset], &kept_.memory[i * slot_bytes],
                          slot.bytes);
      arrivals_[i].record(stream_);
      slot.state = Slot::State::sent;
    } else if (slot.state == Slot::State::sent && arrivals_[i].reached()) {
      slot.state = Slot::State::free;
      freed_.notify_one();
    }
  }
}

void TailStager::stop() {
  claim_up_to(target_.size());
  freed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void TailStager::finish() {
  stop();
  send();
}

}  // namespace tensorshm
