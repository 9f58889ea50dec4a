#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "daemon/catalog.hpp"
#include "daemon/channels.hpp"
#include "daemon/closer.hpp"
#include "daemon/groups.hpp"
#include "daemon/holdings.hpp"
#include "daemon/keeper_link.hpp"
#include "daemon/session.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {

/// Keeps the connections, and answers their requests from the catalog and the holdings. A change
/// is committed to the ledger before any client can learn of it.
class Service {
 public:
  /// Goes on from what the ledger has.
  Service(Events& events, Ledger& ledger, KeeperLink& keeper, std::vector<Limit> limits);

  /// Takes the socket, unless it throws for the limit on connections.
  void admit(os::Fd& socket, const std::optional<Error>& refusal);

  bool has_clients() const { return !sessions_.empty(); }
  bool idle() const {
    return sessions_.empty() && catalog_.entries().empty() && channels_.size() == 0 &&
           groups_.size() == 0;
  }
  bool stop_requested() const { return stop_requested_; }

 private:
  using SessionId = std::uint64_t;
  /// Tries to answer a request that had to wait. False if it must wait on.
  using Attempt = std::function<bool(Session&)>;
  /// Of the daemon's first server.
  struct Start {
    Id id{};
    os::Clock::rep at = 0;
  };
  struct Parked {
    std::string name;
    Attempt attempt;
  };

  void on_readable(SessionId id);
  void handle(SessionId id, Session& session, Session::Request request);
  bool has_news(const protocol::Get& get);
  void get(Session& session, const protocol::Get& get);
  void publish(SessionId id, const protocol::Publish& publish, std::vector<os::Fd> fds);
  void remove(SessionId id, const protocol::Remove& remove);
  void claim(SessionId id, const protocol::Claim& claim, std::vector<os::Fd> fds);
  protocol::Current stat(const std::string& name);
  protocol::Status::Reply status();
  void restart(Session& session, const protocol::Restart& restart, const os::Fd& program);
  void stop(Session& session, const protocol::Stop& stop);

  /// Throws Conflict if the name stands for another kind of thing.
  void check_kind(const std::string& name, protocol::NameKind wanted);
  void commit_and_free(const std::vector<VersionKey>& retired, std::function<void()> done);
  void answer(SessionId id, const Catalog::Outcome& outcome, std::vector<SharedFd> fds,
              bool once_freed);
  void attempt_or_park(SessionId id, const std::string& name, Attempt attempt);
  void wake(const std::string& name);
  void watch_owner(const Id& owner, const SharedFd& lifeline);
  void end_owner(Id owner);

  Events& events_;
  Ledger& ledger_;
  KeeperLink& keeper_;
  Id id_;
  Quota quota_;
  Catalog catalog_;
  Holdings holdings_;
  Closer closer_;
  Channels channels_;
  Groups groups_;
  std::map<SessionId, Session> sessions_;
  std::map<SessionId, Parked> parked_;
  std::map<Id, Events::Watch> lifelines_;
  SessionId last_session_ = 0;
  Start started_;
  bool stop_requested_ = false;
};

}  // namespace tensorshm::daemon
