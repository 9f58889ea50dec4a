#pragma once

#include "daemon/server/router.hpp"

namespace tensorshm::daemon {

/// The clients' sessions, and those of their requests that wait for a name to change.
///
/// It keeps a reserve of descriptors and of connections, so that an operator can always get in.
/// Nothing that lasts may draw on it, and a newcomer takes the place of the longest idle.
class Connections {
 public:
  /// Tries to answer a request. False if it must wait.
  using Attempt = std::function<bool(Session&)>;

  Connections(os::EventLoop& events, const Router& router) : events_(events), router_(router) {}

  /// Takes the socket, unless it throws for the limit on connections.
  void admit(os::Fd& socket, const std::optional<Error>& refusal);
  void close_all();

  std::size_t size() const { return sessions_.size(); }
  /// Null once it has ended.
  Session* find(SessionId id);

  /// Makes the attempt now, and again at each wake() of the name, until it succeeds or throws.
  void attempt_or_park(const Call& call, const std::string& name, Attempt attempt);
  void wake(const std::string& name);

 private:
  struct Parked {
    std::string name;
    Attempt attempt;
  };

  void on_readable(SessionId id);
  void close(SessionId id);
  /// False if every session has a request in progress.
  bool close_longest_idle();

  os::EventLoop& events_;
  const Router& router_;
  DescriptorsInFlight in_flight_;
  std::map<SessionId, Session> sessions_;
  std::map<SessionId, Parked> parked_;
  SessionId last_session_ = 0;
};

}  // namespace tensorshm::daemon
