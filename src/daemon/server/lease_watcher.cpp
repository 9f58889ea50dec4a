#include "daemon/server/lease_watcher.hpp"

#include <sys/inotify.h>
#include <unistd.h>

#include <array>

#include "os/lease.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {

LeaseWatcher::LeaseWatcher(os::EventLoop& events, ReplicatedState& state, Closer& closer)
    : state_(state), closer_(closer), timer_(events, [this] { on_timer(); }) {
  if (os::Fd inotify{::inotify_init1(IN_CLOEXEC | IN_NONBLOCK)})
    inotify_.emplace(events, std::move(inotify), [this] { on_closes(); });
}

LeaseWatcher::Ticket LeaseWatcher::watch(os::SharedFd file, OnEnd on_end) {
  Ticket ticket =
      inotify_ ? ::inotify_add_watch(inotify_->fd().get(), file->path().c_str(), IN_CLOSE) : -1;
  if (ticket < 0 || watched_.contains(ticket)) ticket = --last_unnotified_;
  watched_[ticket] = {std::move(file), std::move(on_end)};
  check_soon(ticket);
  return ticket;
}

void LeaseWatcher::cancel(Ticket ticket) {
  if (watched_.erase(ticket) != 0 && ticket >= 0)
    ::inotify_rm_watch(inotify_->fd().get(), static_cast<int>(ticket));
}

bool LeaseWatcher::check(const std::set<Ticket>& tickets) {
  RetiredFds retired;
  bool any_ended = false;
  for (const Ticket ticket : tickets) {
    const auto found = watched_.find(ticket);
    if (found == watched_.end() || os::is_leased(*found->second.file)) continue;
    const OnEnd on_end = std::move(found->second.on_end);
    cancel(ticket);
    retired.add(on_end());
    any_ended = true;
  }
  if (!any_ended) return false;
  state_.commit();
  closer_.close(std::move(retired));
  return true;
}

void LeaseWatcher::check_all() {
  last_full_check_ = os::Clock::now();
  std::set<Ticket> all;
  for (const auto& [ticket, watched] : watched_) all.insert(all.end(), ticket);
  // What has ended may have had leases of its own.
  while (check(all)) {
  }
}

void LeaseWatcher::check_soon(Ticket ticket) {
  if (due_.empty()) timer_.start(std::chrono::milliseconds(2));
  due_.insert(ticket);
}

void LeaseWatcher::on_closes() {
  std::array<inotify_event, 256> events{};  // Those of files have no name after them.
  const ssize_t size = ::read(inotify_->fd().get(), events.data(), sizeof events);
  std::set<Ticket> closed;
  for (ssize_t i = 0; i < size / ssize_t{sizeof events[0]}; ++i) closed.insert(events[i].wd);
  check(closed);
  // The kernel reports a close just before it takes the lock away.
  for (const Ticket ticket : closed) {
    if (watched_.contains(ticket)) check_soon(ticket);
  }
}

void LeaseWatcher::on_timer() {
  check(std::exchange(due_, {}));
  if (watched_.empty()) return;
  const std::chrono::milliseconds period(watched_.begin()->first < 0 ? 20 : 1000);
  if (os::Clock::now() - last_full_check_ >= period) check_all();
  timer_.start(period);
}

}  // namespace tensorshm::daemon
