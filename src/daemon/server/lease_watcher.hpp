#pragma once

#include <functional>
#include <map>
#include <set>

#include "daemon/failover/replicated_state.hpp"
#include "daemon/server/closer.hpp"
#include "os/timer.hpp"

namespace tensorshm::daemon {

/// Notices when a file's last lease ends. No lock wakes anybody, but the close that ends it does,
/// through inotify. It also looks at every file once a second, or more often without inotify.
class LeaseWatcher {
 public:
  /// Erases the thing's records, and gives what to close once that is committed.
  using OnEnd = std::function<RetiredFds()>;
  using Ticket = std::int64_t;

  LeaseWatcher(os::EventLoop& events, ReplicatedState& state, Closer& closer);
  LeaseWatcher(const LeaseWatcher&) = delete;
  LeaseWatcher& operator=(const LeaseWatcher&) = delete;

  /// `on_end` runs once no other open of `file` is a lease, and never during this call.
  Ticket watch(os::SharedFd file, OnEnd on_end);
  void cancel(Ticket ticket);
  /// Looks at every file now.
  void check_all();

 private:
  struct Watched {
    os::SharedFd file;
    OnEnd on_end;
  };

  /// True if any has ended.
  bool check(const std::set<Ticket>& tickets);
  void check_soon(Ticket ticket);
  void on_closes();
  void on_timer();

  ReplicatedState& state_;
  Closer& closer_;
  std::optional<os::EventLoop::Watch> inotify_;
  os::Timer timer_;
  std::map<Ticket, Watched> watched_;  // By inotify's number, or a negative one where that failed.
  Ticket last_unnotified_ = 0;
  std::set<Ticket> due_;
  std::chrono::steady_clock::time_point last_full_check_;
};

}  // namespace tensorshm::daemon
