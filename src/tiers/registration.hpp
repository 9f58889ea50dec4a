#pragma once

#include <span>

#include "backend/backend.hpp"
#include "core/manifest.hpp"

namespace tensorshm {

/// A region of a version on the host.
struct HostRegion {
  const os::Fd& lease;
  const Region& region;
  std::span<const os::Fd> segments;
  /// It is to be a spare, so this process may well copy it again.
  bool is_kept = false;
};

/// Has the GPU read the start of `source` into `target` by itself, while this thread registers the
/// next piece with the driver. It returns how many bytes have arrived: fewer, or none, where the
/// driver refuses or staging is quicker. If it throws, queued copies may still write to `target`.
///
/// Registering takes longer than the copy, so the process keeps the registration, under a weak
/// lease, for as long as the daemon keeps the source.
std::uint64_t copy_registered(const HostRegion& source, Backend& gpu, Range target);

/// Ends those whose sources the daemon has let go of, and waits a moment for that. A background
/// thread would do so a little later.
void end_stale_registrations();

}  // namespace tensorshm
