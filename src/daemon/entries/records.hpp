#pragma once

#include "daemon/failover/record.hpp"
#include "protocol/messages.hpp"

namespace tensorshm::daemon {

/// One version of one name, in one of the places that it has been moved to.
struct VersionKey {
  static VersionKey of(const std::string& name, const protocol::Current& current) {
    return {name, current.version, current.moves};
  }

  std::string name;
  std::uint64_t version = 0;
  std::uint64_t moves = 0;
  friend auto operator<=>(const VersionKey&, const VersionKey&) = default;
  static auto fields(auto& self) { return std::tie(self.name, self.version, self.moves); }
};

/// What a name stood for at one time.
struct CurrentRecord {
  std::uint64_t version = 0;
  Id id{};
  std::uint64_t latest = 0;
  protocol::NameKind kind = protocol::NameKind::absent;
  std::uint64_t moves = 0;
  std::uint64_t opens = 0;
  static auto fields(auto& self) {
    return std::tie(self.version, self.id, self.latest, self.kind, self.moves, self.opens);
  }
};

/// Where a version's copies are, and whether it gives way.
struct TierRecord {
  bool evictable = false;
  std::uint64_t evictions = 0;
  /// What it had on its GPU, while it is evicted.
  std::optional<RegionRecord> evicted_from{};
  std::optional<CurrentRecord> spare{};
  /// The highest that a spare has had. No later copy may have it, since it can still be held.
  std::uint64_t spares_moves = 0;
  static auto fields(auto& self) {
    return std::tie(self.evictable, self.evictions, self.evicted_from, self.spare,
                    self.spares_moves);
  }
};

// These three are under the entry's name.

struct EntryRecord {
  static constexpr const char* prefix = "entry/";
  CurrentRecord current;
  std::uint64_t nbytes = 0;
  std::optional<Id> owner;
  TierRecord tier{};
  static auto fields(auto& self) { return std::tie(self.current, self.nbytes, self.owner); }
  static auto added_fields(auto& self) { return std::tie(self.tier); }
};

struct LastVersionRecord {
  static constexpr const char* prefix = "last/";
  std::uint64_t version = 0;
  static auto fields(auto& self) { return std::tie(self.version); }
};

struct ClaimRecord {
  static constexpr const char* prefix = "claim/";
  Id owner{};
  static auto fields(auto& self) { return std::tie(self.owner); }
};

/// Under its number: the removed names whose hashes give that number.
struct RemovedNamesRecord {
  static constexpr const char* prefix = "removed/";
  static constexpr bool is_added = true;
  struct Name {
    std::uint64_t hash = 0;
    std::uint64_t last_version = 0;
  };
  std::vector<Name> names{};  ///< Oldest first.
  std::uint64_t floor = 0;    ///< The highest version of any that has been forgotten.
  static auto fields(auto& self) { return std::tie(self.names, self.floor); }
};

/// The answer to a request that may be sent again.
struct ResultRecord {
  static constexpr const char* prefix = "result/";
  std::uint64_t number = 0;
  Id client{};
  std::uint64_t request_number = 0;
  CurrentRecord result;
  static auto fields(auto& self) {
    return std::tie(self.number, self.client, self.request_number, self.result);
  }
};

/// Of transient entries or of a claim. Its descriptor is its liveness pipe.
struct OwnerRecord {
  static constexpr const char* prefix = "owner/";
  Id id{};
  Id key() const { return id; }
  static auto fields(auto& self) { return std::tie(self.id); }
  static bool is_sound(std::size_t fd_count) { return fd_count == 1; }
};

/// Under the number of its leases.
struct LeaseHolderRecord : ProcessRecord {
  static constexpr const char* prefix = "holder/";
};

/// Its descriptors are the manifest, the leases on its sources, and the segments.
struct VersionRecord {
  static constexpr const char* prefix = "version/";
  struct Part {
    Id region{};
    std::uint32_t fd_count = 0;
  };
  VersionKey key;
  Id id{};
  std::uint64_t nbytes = 0;
  bool retired = false;
  std::vector<VersionKey> sources;
  std::vector<Part> parts{};
  static auto fields(auto& self) {
    return std::tie(self.key, self.id, self.nbytes, self.retired, self.sources, self.parts);
  }
  bool is_sound(std::size_t fd_count) const {
    std::size_t wanted = 1 + sources.size();
    for (const Part& part : parts) wanted += part.fd_count;
    return fd_count == wanted;
  }
};

/// What has given way on one device.
struct EvictionsRecord {
  static constexpr const char* prefix = "evictions/";
  static constexpr bool is_added = true;
  DeviceKind kind = DeviceKind::cpu;
  Id device_uuid{};
  std::uint64_t entries = 0;
  std::uint64_t spares = 0;
  static auto fields(auto& self) {
    return std::tie(self.kind, self.device_uuid, self.entries, self.spares);
  }
};

using EntryRecords =
    std::tuple<EntryRecord, LastVersionRecord, ClaimRecord, ResultRecord, OwnerRecord,
               LeaseHolderRecord, VersionRecord, RemovedNamesRecord, EvictionsRecord>;

}  // namespace tensorshm::daemon
