// How a sender finds space for a message: in its ring, after a wait, or in a new ring.

#include "channel/sender.hpp"
#include "core/text.hpp"
#include "os/prefetch.hpp"

namespace tensorshm::detail {

using os::Progress;

void SenderCore::find_space(Request& request) {
  if (try_allocate(request, true) == Progress::done || wait_for_space(request)) return;
  const std::lock_guard lock(mutex_);
  check_open();
  fail<Timeout>(
      "channel {} had no space for a message of {} within {} s. {}{}. Space returns when receivers "
      "drop a message and its tensors; or give the sender more capacity or depth",
      quote(member_->name()), format_bytes(request.needs.nbytes), request.limit.timeout().count(),
      request.is_held_back ? "Another thread's message has waited longer, and goes first. " : "",
      send_ring_ ? send_ring_->writer.describe_usage() : "Its memory is being replaced");
}

bool SenderCore::find_space_now(Request& request) {
  const std::lock_guard lock(mutex_);
  check_open();
  return !is_replacing_ring_ && try_current_ring(request, true) == Progress::done;
}

bool SenderCore::wait_for_space(Request& request) {
  struct InLine {
    InLine(SenderCore& sender, Request& request) : sender(sender), request(request) {
      const std::lock_guard lock(sender.mutex_);
      request.ticket = sender.turns_.join(os::Clock::now());
    }
    ~InLine() {
      const std::lock_guard lock(sender.mutex_);
      sender.turns_.leave(request.ticket, os::Clock::now());
    }
    SenderCore& sender;
    Request& request;
  } const in_line(*this, request);
  const auto current_ring = [this] {
    const std::lock_guard lock(mutex_);
    return send_ring_;
  };
  const os::Deadline patience(
      std::min<Seconds>(request.limit.timeout(), std::chrono::milliseconds(2)));
  const auto look = [&] { return try_allocate(request, !patience.passed()); };
  const auto on_quiet = [&] {
    if (!member_->look_for_deaths()) return;
    if (const auto send_ring = current_ring()) send_ring->mapped->check_gpus();
  };
  os::Doorbell& common = member_->control().space;
  const bool has_own = member_->tail() != nullptr && os::EitherBell::is_offered();
  os::EitherBell bells(common, has_own ? member_->tail()->own_bell(member_->member_id()) : common);
  return os::wait_at(bells, request.limit.deadline(), look, on_quiet);
}

Progress SenderCore::try_allocate(Request& request, bool patient) {
  Lock lock(mutex_);
  for (;;) {
    check_open();
    if (is_replacing_ring_) {
      await_replacement(lock, request.limit);
      continue;
    }
    if (const auto progress = try_current_ring(request, patient)) return *progress;
    request.fragmented_since.reset();
    if (!replace_ring(lock, request.limit)) return Progress::pending;
  }
}

std::optional<Progress> SenderCore::try_current_ring(Request& request, bool patient) {
  if (!send_ring_) return std::nullopt;
  channel::RingWriter& writer = send_ring_->writer;
  const auto when_ready = [&] {
    return writer.all_ready() ? std::nullopt : std::optional(Progress::pending);
  };
  if (send_ring_->device != device_.load(std::memory_order_acquire)) return when_ready();
  request.is_held_back = turns_.is_behind(request.ticket) &&
                         turns_.holds_back(writer.all_received(), os::Clock::now());
  if (request.is_held_back) return Progress::pending;
  if (const auto allocation = writer.try_reserve(request.needs, patient)) {
    send_ring_->mapped->prefetch(allocation->data_at, os::prefetch_to_write);
    request.send_ring = send_ring_;
    request.allocation = *allocation;
    return Progress::done;
  }
  if (writer.poisoned()) return when_ready();
  if (member_->is_orphaned() && writer.lacks_a_receiver()) member_->throw_orphaned("receiver");
  const os::Clock::time_point now = os::Clock::now();
  turns_.observe(writer.slots_freed(), now);
  if (!writer.is_fragmented(request.needs)) {
    request.fragmented_since.reset();
    return writer.spared_newest() || writer.depends_on_gpu() ? Progress::pending : Progress::idle;
  }
  // A loop holds each message until it has the next, so one that lies in the middle of the ring
  // might never go. A slow receiver must not cost a new ring for each message, though.
  if (!request.fragmented_since) request.fragmented_since = now;
  if (now - *request.fragmented_since <= std::chrono::milliseconds(250)) return Progress::pending;
  return when_ready();
}

void SenderCore::await_replacement(Lock& lock, channel::TimeLimit& limit) {
  lock.unlock();
  if (!os::poll_until(limit.for_daemon(), [this] { return !is_replacing_ring_ || closed_; })) {
    fail<Timeout>(
        "another thread did not get new memory for channel {} within {} s; see whether the "
        "daemon's process is stopped",
        quote(member_->name()), limit.timeout().count());
  }
  lock.lock();
}

// The old ring is retired last, so it goes on working if the new one is refused or times out.
bool SenderCore::replace_ring(Lock& lock, channel::TimeLimit& limit) {
  if (send_ring_) next_sequence_ = send_ring_->writer.next_sequence();
  // A poisoned one gives out no more space, and its memory may be what the new one needs.
  if (send_ring_ && send_ring_->writer.poisoned()) std::exchange(send_ring_, nullptr)->retire();
  const std::uint64_t first_sequence = next_sequence_;
  const os::Deadline& deadline = limit.for_daemon();
  is_replacing_ring_ = true;
  lock.unlock();
  std::shared_ptr<channel::SendRing> fresh;
  try {
    channel::BlankRing blank(options_, device_, [&](const Region& region, const auto& allocate) {
      return member_->reserve(region, allocate, deadline.left());
    });
    fresh = std::make_shared<channel::SendRing>(member_, std::move(blank), first_sequence,
                                                deadline.left());
  } catch (...) {
    is_replacing_ring_ = false;
    throw;
  }
  lock.lock();
  is_replacing_ring_ = false;
  check_open();
  // A reservation that was committed meanwhile has taken the new ring's first sequence.
  const bool is_next = !send_ring_ || send_ring_->writer.next_sequence() == first_sequence;
  if (is_next) send_ring_.swap(fresh);
  if (fresh) fresh->retire();
  return is_next;
}

}  // namespace tensorshm::detail
