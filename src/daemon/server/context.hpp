#pragma once

#include "daemon/failover/replicated_state.hpp"
#include "daemon/memory/account.hpp"
#include "daemon/server/closer.hpp"
#include "daemon/server/names.hpp"
#include "daemon/server/reservations.hpp"
#include "daemon/server/router.hpp"

namespace tensorshm::daemon {

/// What the parts of a server share. A part adds its requests to the router and itself to the
/// names, goes on from its records in the state, and commits a change before any client can learn
/// of it.
struct Context {
  Context(os::EventLoop& events, ReplicatedState& state, std::vector<Limit> limits)
      : events(events),
        state(state),
        account(std::move(limits)),
        closer(events),
        leases(events, state, closer),
        reservations(state, account, leases) {
    account.on_shortage([this] { leases.check_all(); });
  }

  os::EventLoop& events;
  ReplicatedState& state;
  MemoryAccount account;
  Closer closer;
  LeaseWatcher leases;
  Reservations reservations;
  Router router;
  Names names;
};

}  // namespace tensorshm::daemon
