#pragma once

#include "protocol/cache_index.hpp"
#include "protocol/messages.hpp"

// A member talks to the daemon only to join.

namespace tensorshm::protocol {

inline constexpr std::string_view caches_feature = "block caches";

/// What all members of a cache must agree on.
struct CacheShape {
  static constexpr bool extensible = true;
  std::uint64_t block_bytes = 0;
  std::uint32_t blocks = 0;  ///< Zero takes as many as the cache has.
  DeviceKind kind = DeviceKind::cpu;
  Id device_uuid{};
  friend bool operator==(const CacheShape&, const CacheShape&) = default;
  static auto fields(auto& self) {
    return std::tie(self.block_bytes, self.blocks, self.kind, self.device_uuid);
  }
};

/// With an arena, it makes the cache if the name is free, and first carries a zeroed index and the
/// arena's segments. It always carries the member's witness and liveness pipe.
///
/// The witness is a memfd that the member has its GPU driver pin before it queues any work. The
/// driver keeps that pin for as long as such work can run.
struct JoinCache {
  static constexpr Type type = Type::join_cache;
  static constexpr bool extensible = true;
  static std::string_view feature() { return caches_feature; }
  /// It carries a lease on the index, and the arena's segments.
  struct Reply {
    static constexpr bool extensible = true;
    std::optional<Region> arena{};  ///< Unset if there is no such cache.
    std::uint32_t blocks = 0;
    std::uint8_t member = 0;
    static auto fields(auto& self) { return std::tie(self.arena, self.blocks, self.member); }
  };
  std::uint32_t layout = first_cache_layout;
  std::string name{};
  Id member{};  ///< Random, so that a retry is not taken for another member.
  CacheShape shape{};
  std::optional<Region> arena{};
  static auto fields(auto& self) {
    return std::tie(self.layout, self.name, self.member, self.shape, self.arena);
  }
};

struct CacheReport {
  static constexpr bool extensible = true;
  std::string name;
  Region arena{};
  std::uint64_t block_bytes = 0;
  std::uint64_t capacity_blocks = 0;
  std::uint64_t blocks = 0;
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t evictions = 0;
  std::vector<HolderRecord> members{};
  static auto fields(auto& self) {
    return std::tie(self.name, self.arena, self.block_bytes, self.capacity_blocks, self.blocks,
                    self.hits, self.misses, self.evictions, self.members);
  }
};

/// The first cache after the name `after` whose name starts with `prefix`.
struct NextCache {
  static constexpr Type type = Type::next_cache;
  static constexpr bool extensible = true;
  static std::string_view feature() { return caches_feature; }
  struct Reply {
    static constexpr bool extensible = true;
    std::optional<CacheReport> report{};
    static auto fields(auto& self) { return std::tie(self.report); }
  };
  std::string prefix;
  std::string after{};
  static auto fields(auto& self) { return std::tie(self.prefix, self.after); }
};

}  // namespace tensorshm::protocol
