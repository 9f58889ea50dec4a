#pragma once

#include "client/client.hpp"
#include "os/memfd.hpp"
#include "protocol/memory_messages.hpp"

// A client's part in the daemon's account of memory.

namespace tensorshm {

/// Has the daemon count the regions while this process or a forked child has the result, or until a
/// version with this id is published. Throws OutOfMemory if they would pass a limit. A daemon of
/// the first release only checks that.
os::MappedFile reserve_memory(detail::Client& client, const Id& id, std::vector<Region> regions,
                              Seconds timeout = forever);

/// Waits until the daemon has freed what nobody holds any more. False if that cannot be done.
bool wait_for_freeing(detail::Client& client, Seconds timeout = forever);

/// Nothing from a daemon of the first release.
std::optional<protocol::Usage::Reply> ask_usage(detail::Client& client);

}  // namespace tensorshm
