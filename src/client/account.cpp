#include "client/account.hpp"

#include <array>

#include "memory/release.hpp"
#include "os/lease.hpp"

namespace tensorshm {

os::MappedFile reserve_memory(detail::Client& client, const Id& id, std::vector<Region> regions,
                              Seconds timeout) {
  const os::Deadline deadline(timeout);
  const os::Fd witness = os::make_sealed_memfd("tensorshm-reservation", "reserved");
  os::MappedFile lease(os::take_lease(witness, 0));
  const protocol::Reserve request{id, std::move(regions)};
  const std::array fds{witness.get()};
  try {
    client.call(request, fds, timeout);
  } catch (const Unsupported&) {
    client.call(protocol::Room{request.regions}, {}, deadline.left());
  } catch (const OutOfMemory&) {
    // What this process has just dropped may be all that is in the way.
    finish_releases(os::Deadline(deadline.left(std::chrono::seconds(1))));
    client.call(request, fds, deadline.left());
  }
  return lease;
}

bool wait_for_freeing(detail::Client& client, Seconds timeout) {
  try {
    client.call(protocol::Usage{true}, {}, timeout);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::optional<protocol::Usage::Reply> ask_usage(detail::Client& client) {
  try {
    return client.call(protocol::Usage{}).body;
  } catch (const Unsupported&) {
    return std::nullopt;
  }
}

}  // namespace tensorshm
