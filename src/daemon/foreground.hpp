#pragma once

#include <functional>

#include "daemon/serve.hpp"

// A container or a service unit ends when its first process does. So the process in the foreground
// is neither the server nor the standby: it only waits for both to end, and passes on the request
// to.

namespace tensorshm::daemon {

/// What a server tells that process.
enum class Report : char { serving = 'r', stopped = 's', displaced = 'd' };

/// Blocks SIGTERM and SIGINT, and gives a descriptor that they make readable.
os::Fd catch_stop_signals();

/// Forks the daemon, and returns the exit status, in both processes. Throws PeerLost if the daemon
/// was killed, and Conflict if it lost its directory to another.
int serve_in_foreground(ServeOptions options, const std::function<void()>& on_ready);

}  // namespace tensorshm::daemon
