#pragma once

#include "daemon/failover/record.hpp"
#include "protocol/cache_index.hpp"

namespace tensorshm::daemon {

/// Under the cache's name. Its descriptor is the index.
struct CacheRecord {
  static constexpr const char* prefix = "cache/";
  static constexpr bool is_added = true;
  static constexpr std::uint32_t newest_layout = protocol::newest_cache_layout;
  Id id{};
  std::uint64_t block_bytes = 0;
  std::uint32_t blocks = 0;
  std::uint32_t layout = protocol::first_cache_layout;
  static auto fields(auto& self) {
    return std::tie(self.id, self.block_bytes, self.blocks, self.layout);
  }
  bool is_sound(std::size_t fd_count) const {
    return fd_count == 1 && layout <= newest_layout && blocks != 0 &&
           blocks <= protocol::max_cache_blocks;
  }
};

/// Its descriptors are the segments.
struct ArenaRecord {
  static constexpr const char* prefix = "arena/";
  static constexpr bool is_added = true;
  RegionRecord region;
  static auto fields(auto& self) { return std::tie(self.region); }
  bool is_sound(std::size_t fd_count) const { return region.has_segments(fd_count); }
};

/// Its descriptors are its liveness pipe and its witness.
struct CacheMemberRecord {
  static constexpr const char* prefix = "cache-member/";
  static constexpr bool is_added = true;
  std::uint8_t number = 0;
  Id request{};
  /// Unset once it has ended. The pipe then stands for its GPU work.
  std::optional<ProcessRecord> process{};
  std::uint8_t key() const { return number; }
  static auto fields(auto& self) { return std::tie(self.number, self.request, self.process); }
  static bool is_sound(std::size_t fd_count) { return fd_count == 2; }
};

using CacheRecords = std::tuple<CacheRecord, ArenaRecord, CacheMemberRecord>;

}  // namespace tensorshm::daemon
