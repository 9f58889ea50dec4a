#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "os/fd.hpp"
#include "tensorshm/error.hpp"

// Memory that this process has published without a copy must not be reused while anybody holds it.

namespace tensorshm {

/// Keeps `owners` alive until nobody has a lease on `manifest`, and for `grace` after that. Keep a
/// lease of your own until the daemon has one. With a number, only that lease counts.
void keep_while_leased(os::Fd manifest, std::shared_ptr<void> owners,
                       std::chrono::milliseconds grace,
                       std::optional<std::uint64_t> lease_number = std::nullopt);

/// Lets go of the owners whose time has come. A background thread does so too, a little later.
TENSORSHM_API void release_unheld_publications();
/// The same at a bounded cost: it looks at the newest, and at a few of the others in turn.
void release_some_unheld_publications();

}  // namespace tensorshm
