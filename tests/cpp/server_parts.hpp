#pragma once

#include "daemon/entries/evictor.hpp"

namespace tensorshm::test {

/// The parts of a server that keep what users stored.
struct ServerParts {
  explicit ServerParts(daemon::ReplicatedState::Records records = {},
                       std::vector<daemon::Limit> limits = {})
      : state(std::move(records)), context(events, state, std::move(limits)) {}

  daemon::ReplicatedState state;
  os::EventLoop events;
  daemon::Context context;
  daemon::Catalog catalog{state};
  daemon::VersionTable versions{context};
  daemon::Tiers tiers{state, catalog, versions};
  daemon::Evictor evictor{context, catalog, tiers, versions};
};

}  // namespace tensorshm::test
