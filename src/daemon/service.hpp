#pragma once

#include "daemon/caches/caches.hpp"
#include "daemon/channels/channels.hpp"
#include "daemon/entries/entries.hpp"
#include "daemon/groups/groups.hpp"
#include "daemon/records.hpp"

namespace tensorshm::daemon {

/// Puts the parts of a server together, and answers the requests about the daemon as a whole.
class Service {
 public:
  /// Goes on from what the replicated state has.
  Service(os::EventLoop& events, ReplicatedState& state, StandbyLink& standby,
          std::vector<Limit> limits);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  /// Clients do not wait for the memory to be freed.
  ~Service() { connections_.close_all(); }

  Connections& connections() { return connections_; }
  bool idle() const;
  bool stop_requested() const { return stop_requested_; }

 private:
  void status(Call& call, const protocol::Status& status);
  void restart(Call& call, const protocol::Restart& restart);
  [[noreturn]] void upgrade(const os::Fd& program);
  void stop(Call& call, const protocol::Stop& stop);

  StandbyLink& standby_;
  Id id_;
  StartRecord started_;
  Context context_;
  Connections connections_;
  Entries entries_;
  Channels channels_;
  Groups groups_;
  Caches caches_;
  bool stop_requested_ = false;
};

}  // namespace tensorshm::daemon
