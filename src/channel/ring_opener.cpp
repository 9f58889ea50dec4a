#include "channel/ring_opener.hpp"

#include "backend/devices.hpp"
#include "channel/time_limit.hpp"
#include "core/text.hpp"
#include "os/process.hpp"

namespace tensorshm::channel {

RingOpener::RingOpener(std::shared_ptr<Member> member, std::shared_ptr<void> stay,
                       bool copy_on_write)
    : member_(std::move(member)), copy_on_write_(copy_on_write), stay_(std::move(stay)) {}

void RingOpener::open_first(std::uint64_t up_to) {
  Lock lock(mutex_);
  while (opened_.last < up_to) open_next(lock, false);
}

void RingOpener::request(std::uint64_t up_to) {
  const Lock lock(mutex_);
  wanted_ = std::max(wanted_, up_to);
  if (is_working_ || !stay_ || opened_.error || opened_.last >= wanted_) return;
  if (thread_.joinable()) thread_.join();
  thread_ = os::start_thread("tensorshm-open", [this] { work(); });
  is_working_ = true;
}

bool RingOpener::is_advancing() { return is_advancing(Lock(mutex_)); }

bool RingOpener::is_advancing(const Lock& /*lock*/) const {
  return is_working_ && (!asked_at_ || os::Clock::now() - *asked_at_ < daemon_grace);
}

void RingOpener::await(std::uint64_t up_to, const os::Deadline& deadline) {
  Lock lock(mutex_);
  while (opened_.last < up_to && is_advancing(lock) && !deadline.passed()) {
    advanced_.wait_for(lock, deadline.left(os::interrupt_interval));
    lock.unlock();
    os::check_interrupt();
    lock.lock();
  }
}

RingOpener::Opened RingOpener::collect() {
  const Lock lock(mutex_);
  return {std::exchange(opened_.rings, {}), opened_.last, std::exchange(opened_.error, nullptr)};
}

void RingOpener::stop() noexcept {
  Lock lock(mutex_);
  const std::shared_ptr<void> stay = std::exchange(stay_, nullptr);
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
  collect();
}

void RingOpener::work() {
  Lock lock(mutex_);
  while (stay_ && !opened_.error && opened_.last < wanted_) {
    try {
      open_next(lock, true);
    } catch (const Timeout&) {
      // Each call that waits for the ring has a time-out of its own.
      if (!lock) lock.lock();
    } catch (...) {
      if (!lock) lock.lock();
      opened_.error = std::current_exception();
      asked_at_.reset();
    }
  }
  is_working_ = false;
  lock.unlock();
  advanced_.notify_all();
  member_->control().arrivals.wake_all();
}

void RingOpener::open_next(Lock& lock, bool has_joined) {
  MappedRing::Parts parts{member_, stay_, {}, nullptr};
  const std::uint64_t after = opened_.last;
  if (!asked_at_) asked_at_ = os::Clock::now();
  lock.unlock();
  const auto [next, fds] = member_->next_ring(after);
  lock.lock();
  asked_at_.reset();
  bool is_gone = false;
  if (next.ring) {
    lock.unlock();
    parts.info = *next.ring;
    std::shared_ptr<MappedRing> mapped = map(std::move(parts), fds);
    lock.lock();
    is_gone = mapped == nullptr;
    if (mapped) opened_.rings.push_back(std::move(mapped));
  }
  opened_.last = next.number;
  protocol::ChannelControl& control = member_->control();
  control.members[protocol::member_index(member_->member_id())].rings_seen.store(next.number);
  // A death is reported as any other is. A sender that ended before the join owes nothing.
  if (is_gone && has_joined &&
      control.state_of(next.ring->sender).presence != protocol::Presence::dead) {
    fail<PeerLost>(
        "a sender of channel {} exited before this receiver had opened its memory, so it gets "
        "none of its messages; on a GPU that cannot export virtual memory, keep senders alive "
        "until they have been heard",
        quote(member_->name()));
  }
}

// Null if the memory has gone with its sender.
std::shared_ptr<MappedRing> RingOpener::map(MappedRing::Parts parts,
                                            std::span<const os::Fd> fds) const {
  const protocol::RingInfo info = parts.info;
  const Region& region = info.region;
  if (region.segment_bytes == 0 || info.alignment_bytes == 0 ||
      fds.size() != 1 + region.segment_count()) {
    fail<FormatError>("the daemon's reply lacks a ring's descriptors");
  }
  parts.has_private_writes = info.broadcast && copy_on_write_ && region.kind == DeviceKind::cpu;
  const Access access = !info.broadcast            ? Access::write
                        : parts.has_private_writes ? Access::copy_on_write
                                                   : Access::read;
  const auto map_all = [&]() -> std::shared_ptr<MappedRing> {
    Backend& backend = backend_for(region);
    try {
      parts.data = Mapping::open(backend, region, fds.subspan(1), access);
    } catch (const DeviceError&) {
      // A raw handle ends with its exporter, which may be noticed a moment before that is marked.
      const auto has_ended = [&] { return !member_->control().state_of(info.sender).is_active(); };
      if (!region.raw || !os::poll_until(os::Deadline(std::chrono::seconds(1)), has_ended)) throw;
      return nullptr;
    }
    return MappedRing::make(std::move(parts), fds[0]);
  };
  return in_context(
      [this] { return "cannot open a sender's memory in channel " + quote(member_->name()); },
      map_all);
}

}  // namespace tensorshm::channel
