#pragma once

#include <string_view>
#include <vector>

#include "core/manifest.hpp"
#include "os/wait.hpp"
#include "tensorshm/store.hpp"

namespace tensorshm {

struct ListedVersion {
  EntryInfo info;
  bool current = true;  ///< Else it was replaced or removed, and somebody still holds it.
  std::vector<Region> regions;
  std::vector<Region> spare{};
  std::uint64_t evictions = 0;  ///< How often this version has left a GPU.
};

/// Sorted by name and version.
std::vector<ListedVersion> list_versions(const Store& store, std::string_view prefix);

/// The current version. Throws NotFound.
ListedVersion find_listed(const Store& store, std::string_view name);

/// "1234 (python serve.py), 1235 (...)".
std::string describe_holders(const std::vector<Holder>& holders);

/// Waits until nobody holds `version` of `name` or an earlier one. Throws Timeout, naming them and
/// the `timeout` that `deadline` was made from.
void wait_for_holders(const Store& store, std::string_view name, std::uint64_t version,
                      const os::Deadline& deadline, Seconds timeout);

/// The same for all clients of one daemon, in whichever container they are.
TENSORSHM_API Id daemon_id(const Store& store);

}  // namespace tensorshm
