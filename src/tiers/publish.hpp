#pragma once

#include <span>

#include "client/client.hpp"
#include "protocol/tier_messages.hpp"

namespace tensorshm {

/// The conditions for a copy that is to take the place of `source`, which has these regions. The
/// reply waits until a GPU's memory is free. Nobody needs to wait for the host's.
protocol::Publish request_to_move(const protocol::Current& source, bool writable,
                                  std::span<const Region> regions);

/// Hands a version, or a copy of one, to the daemon, and makes room if that is at its limit.
///
/// `segments` has the descriptors of each region, or none for one that a source has. The request
/// has its name and conditions, and the rest is filled in here. One with an owner is transient.
Response<protocol::Publish> send_publish(detail::Client& client, protocol::Place request,
                                         const ManifestSummary& summary, const os::Fd& manifest,
                                         std::span<const std::span<const os::Fd>> segments);

}  // namespace tensorshm
