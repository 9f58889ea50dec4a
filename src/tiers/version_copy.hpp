#pragma once

#include "backend/backend.hpp"
#include "client/fetched.hpp"
#include "memory/mapping.hpp"
#include "memory/usage.hpp"
#include "tiers/room.hpp"

namespace tensorshm {

/// A copy of a version in other memory, made region by region, so every offset stays. The version
/// must have memory of its own.
class VersionCopy {
 public:
  /// The regions that `manifest` would have if all of them were on `target`.
  static std::vector<Region> regions_on(Backend& target, const Manifest& manifest, const Id& id);

  /// `id` is the copy's, and has given `regions` theirs.
  VersionCopy(detail::Client& client, std::string_view name, Fetched source, const Id& id,
              std::vector<Region> regions);

  /// As RoomRequest::allocate() takes it.
  void allocate();
  /// Copies, lets go of the source, and publishes in `placing`. Nothing if the name has changed
  /// meanwhile, or a writable source was opened. The copy is held only with `hold`.
  std::optional<Fetched> finish(protocol::Placing placing, bool hold = false);

 private:
  /// Queued copies may use it after an error.
  struct Memory {
    std::optional<Fetched> source;
    std::vector<std::shared_ptr<Mapping>> mappings;
    Usage usage;
  };

  void copy_region(std::size_t index, bool keeps_source);

  detail::Client& client_;
  std::string name_;
  Manifest manifest_;  // The copy's.
  std::vector<Region> source_regions_;
  std::vector<std::vector<os::Fd>> segments_;
  std::shared_ptr<Memory> memory_;
};

/// Gives a victim a spare. False if it was replaced meanwhile, or is writable and was opened.
bool make_spare(detail::Client& client, std::string_view name, Fetched victim);

}  // namespace tensorshm
