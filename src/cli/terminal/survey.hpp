#pragma once

#include <string>
#include <vector>

#include "cli/terminal/cache_table.hpp"
#include "cli/terminal/channel_table.hpp"
#include "protocol/group_messages.hpp"
#include "protocol/memory_messages.hpp"
#include "store/listing.hpp"

namespace tensorshm::cli {

/// The memory that a store keeps alive on one device. Memory that several versions share counts
/// once, and as old only if no current version has it.
struct DeviceMemory {
  Region sample;  ///< Any region on the device.
  std::string device;
  std::uint64_t entry_bytes = 0;
  std::uint64_t spare_bytes = 0;
  std::uint64_t old_bytes = 0;
  std::uint64_t channel_bytes = 0;
  std::uint64_t cache_bytes = 0;
  /// What only the daemon's account knows of: drafts, groups, rings that only receivers keep, and
  /// overhead.
  std::uint64_t other_bytes = 0;
  /// The part of the entries that is frameworks' own memory, which counts against no limit.
  std::uint64_t foreign_bytes = 0;
  protocol::DeviceUsage account{};

  std::uint64_t used_bytes() const {
    return entry_bytes + spare_bytes + old_bytes + channel_bytes + cache_bytes + other_bytes;
  }
  std::uint64_t counted_bytes() const { return used_bytes() - foreign_bytes; }
};

/// What `top` and `metrics` show. It takes several requests, so it is of no one instant.
struct Survey {
  protocol::Status::Reply status;
  std::vector<ListedVersion> entries;
  std::vector<ListedVersion> old_versions;
  std::vector<ListedChannel> channels;
  std::vector<protocol::GroupReport> groups;
  std::vector<protocol::CacheReport> caches;
  std::vector<DeviceMemory> memory;  ///< The host first, even with nothing on it.
};

/// Throws NotFound if no daemon runs.
Survey take_survey(const Store& store, std::vector<ListedChannel> channels);

}  // namespace tensorshm::cli
