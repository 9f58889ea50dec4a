#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "tensorshm/access.hpp"
#include "tensorshm/device.hpp"
#include "tensorshm/metadata.hpp"
#include "tensorshm/timeout.hpp"

namespace tensorshm {

struct ConnectOptions {
  /// Empty means $TENSORSHM_DIR, else /tmp/tensorshm-<uid>.
  std::filesystem::path directory{};
  bool autostart = true;
};

// The namespace is in the names of the library's functions, so a program that was built with the
// first release's shorter structs reaches functions that know their sizes.
inline namespace v2 {

struct PutOptions {
  /// Unset keeps each tensor where it is. With no tensor to go by, it is the current GPU if there
  /// is one, else the host.
  std::optional<Device> device{};
  Metadata metadata{};
  /// Lets readers ask for Access::write.
  bool writable = false;
  /// Removes the name when this process ends.
  bool transient = false;
  /// Publishes only over this version (0: only if the name is absent), else throws Conflict.
  std::optional<std::uint64_t> if_version{};
  /// For Store::put: views that overlap stay views of one block, and all keep their strides.
  bool keep_views = false;
  /// While nobody holds it, it gives way when the store needs room: from a GPU to the host, from
  /// where opening it brings it back, and from the host out of the store.
  bool evictable = false;
};

struct GetOrCreateOptions {
  std::optional<Device> device{};
  /// What the entry must carry. One that disagrees is a Conflict, or with `replace` is made anew.
  Metadata metadata{};
  bool replace = false;
  /// How long to wait for another caller that is making it. Unless that is for ever, it is
  /// also how long to wait for room.
  Seconds timeout = forever;
  Access access = Access::read;
  /// As in PutOptions, for the caller that makes it.
  bool transient = false;
  bool evictable = false;
};

}  // namespace v2

struct GetOptions {
  /// How long to wait for the name, and for room to bring an evicted entry back.
  Seconds timeout{0};
  Access access = Access::read;
};

struct MoveOptions {
  /// On the way from the host to a GPU, keeps the host's copy as a spare, so that moving back
  /// copies nothing. A writable entry gets none.
  bool keep = false;
};

struct RemoveOptions {
  std::optional<std::uint64_t> if_version{};
  /// How long to wait for the last holder to let go. On Timeout the name is gone all the same.
  Seconds wait{0};
};

/// Called on the loading thread. An exception from it cancels the load.
using Progress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

}  // namespace tensorshm
