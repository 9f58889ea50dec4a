#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "daemon/failover/standby.hpp"
#include "os/timer.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {

/// The server's side of the standby: it passes on each commit of the replicated state, and replaces
/// a standby that has died or does not answer.
///
/// A commit that is in the standby's socket is safe. So the server waits only briefly for an
/// answer, and then lets the standby lag behind, until it catches up or is overdue.
class StandbyLink {
 public:
  /// `standby`, if there is one, has what the replicated state has now.
  StandbyLink(os::EventLoop& events, ReplicatedState& state, std::string directory,
              Partner standby);
  StandbyLink(const StandbyLink&) = delete;
  StandbyLink& operator=(const StandbyLink&) = delete;
  ~StandbyLink() { state_.set_mirror({}); }

  /// Nothing while there is no standby.
  std::optional<pid_t> pid() const;

  /// Starts a standby, and ends the one before if there is one. False if that cannot be done now.
  bool replace() noexcept;
  /// Throws unless there is a standby, or one can be started.
  void require();
  /// Runs `program` as the server in this process, with these records. It returns only by throwing.
  [[noreturn]] void upgrade(const os::Fd& program, HandoverFormat format,
                            const ReplicatedState::Records& records);
  /// Makes the standby let go of everything and end.
  void dismiss();

 private:
  void adopt(Partner standby);
  void take_spares();
  void mirror(const ReplicatedState::Changes& changes, const std::vector<Record>& displaced,
              ReplicatedState::Wait wait);
  bool transmit(const StandbyUpdate& update, ReplicatedState::Wait wait);
  bool send(const std::string& packet, std::span<const int> fds);
  /// Reads answers until at most `most_owed` are left. False if the standby has ended.
  bool read_answers(const os::Deadline& deadline, int most_owed = 0);
  void on_timer();

  os::EventLoop& events_;
  ReplicatedState& state_;
  std::string directory_;
  Partner standby_;
  std::optional<os::EventLoop::Watch> watch_;
  std::map<int, std::size_t> uses_;      // How often each descriptor is in the standby's records.
  int unanswered_ = 0;                   // Packets since the last that wanted an answer.
  int owed_ = 0;                         // Answers.
  std::optional<os::Deadline> overdue_;  // While it lags.
  os::Timer timer_;
  bool has_started_ = true;
  int slow_starts_ = 0;           // In a row.
  std::array<os::Fd, 3> spares_;  // Given up to start a standby when descriptors have run out.
};

}  // namespace tensorshm::daemon
