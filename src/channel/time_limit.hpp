#pragma once

#include <optional>

#include "client/client.hpp"
#include "os/wait.hpp"

namespace tensorshm::channel {

inline constexpr std::chrono::seconds daemon_grace = detail::Client::least_patience;

/// One call's time-out. It starts when it is first needed, so a call that does not wait reads no
/// clock.
class TimeLimit {
 public:
  explicit TimeLimit(Seconds timeout) : timeout_(timeout) { os::Deadline::check(timeout); }

  Seconds timeout() const { return timeout_; }

  /// For waits on other members.
  const os::Deadline& deadline() { return deadline_ ? *deadline_ : deadline_.emplace(timeout_); }

  /// For waits on the daemon: the same, but no earlier than the grace after the first of them.
  const os::Deadline& for_daemon() {
    if (for_daemon_) return *for_daemon_;
    const bool is_short = deadline().left(daemon_grace) < daemon_grace;
    return for_daemon_.emplace(is_short ? os::Deadline(daemon_grace) : deadline());
  }

 private:
  Seconds timeout_;
  std::optional<os::Deadline> deadline_;
  std::optional<os::Deadline> for_daemon_;
};

}  // namespace tensorshm::channel
