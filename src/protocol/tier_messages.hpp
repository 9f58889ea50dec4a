#pragma once

#include <cstring>

#include "core/fail.hpp"
#include "protocol/memory_messages.hpp"

// Spares and evictable entries.

namespace tensorshm::protocol {

enum class Placing : std::uint8_t {
  plain,
  evictable,    ///< A new version.
  keeps_spare,  ///< A move to a GPU, after which the host's copy is a spare if it can be.
  spare,        ///< A victim's copy on the host. A writable victim is evicted to it at once.
};

/// A Publish with more to it.
struct Place {
  static constexpr Type type = Type::place;
  static constexpr bool extensible = true;
  static std::string_view feature() { return tiers_feature; }
  struct Reply {
    static constexpr bool extensible = true;
    Current placed;
    static auto fields(auto& self) { return std::tie(self.placed); }
  };
  Publish publish{};
  Placing placing = Placing::plain;
  static auto fields(auto& self) { return std::tie(self.publish, self.placing); }
};

/// Moves an entry to the host, to stay, if that takes no copy.
struct Park {
  static constexpr Type type = Type::park;
  static constexpr bool extensible = true;
  static std::string_view feature() { return tiers_feature; }
  struct Reply {
    static constexpr bool extensible = true;
    bool is_parked = false;
    static auto fields(auto& self) { return std::tie(self.is_parked); }
  };
  std::string name;
  static auto fields(auto& self) { return std::tie(self.name); }
};

/// Of a version that does not have its name, only the last use is told.
struct Tier {
  static constexpr bool extensible = true;
  std::int64_t last_used_nanoseconds = 0;  ///< Since 1970.
  bool evictable = false;
  std::uint64_t evictions = 0;
  std::optional<Region> evicted_from{};
  std::vector<Region> spare{};
  static auto fields(auto& self) {
    return std::tie(self.last_used_nanoseconds, self.evictable, self.evictions, self.evicted_from,
                    self.spare);
  }
};

/// A List whose reply has a Tier for each version.
struct ListTiers {
  static constexpr Type type = Type::list_tiers;
  static constexpr bool extensible = true;
  static std::string_view feature() { return tiers_feature; }
  struct Reply {
    static constexpr bool extensible = true;
    List::Reply page;
    std::vector<Tier> tiers{};
    static auto fields(auto& self) { return std::tie(self.page, self.tiers); }
  };
  List list;
  static auto fields(auto& self) { return std::tie(self.list); }
};

/// The number of a process's leases. It must be a file offset, and 0 is the daemon's own.
inline std::uint64_t lease_number_of(const Id& process) {
  std::uint64_t number = 0;
  std::memcpy(&number, process.data(), sizeof number);
  return number >> 2 | 1;
}

/// Added to that number, it makes a weak lease. Its holder keeps the memory counted, but not in the
/// store, and lets go by itself once the daemon's own lease has ended.
inline constexpr std::uint64_t weak_leases = std::uint64_t{1} << 62;

/// The daemon decides by this rule. Clients apply it too, to fail before a long copy.
inline void check_evictable(const ManifestSummary& summary) {
  if (!summary.has_own_memory()) {
    fail<InvalidArgument>("an evictable entry needs memory of its own; let it be copied");
  }
  const auto& regions = summary.regions;
  if (regions.size() > 2 || (regions.size() == 2 && regions[0].kind != DeviceKind::cpu)) {
    fail<Unsupported>("an evictable entry can lie on only one GPU; publish one for each");
  }
}

}  // namespace tensorshm::protocol
