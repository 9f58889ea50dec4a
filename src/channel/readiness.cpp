// A receiver's descriptor. Neither a futex nor a GPU's write can be polled, so a thread waits for
// them, and it exists only once the descriptor has been asked for.

#include <sys/eventfd.h>

#include "channel/receiver.hpp"
#include "os/process.hpp"

namespace tensorshm::detail {

int ReceiverCore::fileno() {
  member_->check_own_process();
  const std::lock_guard lock(mutex_);
  if (closed_) check_open();
  if (!event_) {
    os::Fd event = os::checked_fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd");
    watcher_ = os::start_thread("tensorshm-watch", [this] { watch(); });
    event_ = std::move(event);
  }
  if (!readable_) update_readable();
  return event_.get();
}

void ReceiverCore::watch() {
  const auto look = [this] {
    const std::lock_guard lock(mutex_);
    return update_readable();
  };
  for (;;) {
    {
      Lock lock(mutex_);
      watch_again_.wait(lock, [this] { return !has_news_ || closed_; });
      if (closed_) return;
    }
    os::wait_at(member_->control().arrivals, os::Deadline(forever), look,
                [this] { member_->look_for_deaths(); });
  }
}

// Returns how the watcher is to go on.
os::Progress ReceiverCore::update_readable() {
  Prospect prospect{Prospect::Kind::message};
  try {
    check_open();
    refresh();
    // No bell rings when the daemon's grace is over.
    const bool is_early = lacks_rings() && opener_.is_advancing();
    if (!opening_error_) prospect = is_early ? Prospect{Prospect::Kind::pending} : survey();
  } catch (const Error&) {
    // The user's call meets the same error.
  }
  show(prospect);
  if (has_news_) return os::Progress::done;
  return prospect.kind == Prospect::Kind::pending ? os::Progress::pending : os::Progress::idle;
}

void ReceiverCore::show(const Prospect& prospect) {
  const bool readable = prospect.progress() == os::Progress::done;
  // News waits for the user's call. An ending does not: a new sender takes it back.
  const bool had_news =
      std::exchange(has_news_, readable && prospect.kind != Prospect::Kind::ended);
  if (had_news && !has_news_) watch_again_.notify_one();
  if (std::exchange(readable_, readable) == readable) return;
  eventfd_t ignored = 0;
  readable ? ::eventfd_write(event_.get(), 1) : ::eventfd_read(event_.get(), &ignored);
}

}  // namespace tensorshm::detail
