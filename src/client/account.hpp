#pragma once

#include "client/client.hpp"
#include "protocol/memory_messages.hpp"

// A client's part in the daemon's account of memory.

namespace tensorshm {

/// Waits until the daemon has freed what nobody holds any more. False if that cannot be done.
bool wait_for_freeing(detail::Client& client, Seconds timeout = forever);

/// Nothing from a daemon of the first release.
std::optional<protocol::Usage::Reply> ask_usage(detail::Client& client);

}  // namespace tensorshm
