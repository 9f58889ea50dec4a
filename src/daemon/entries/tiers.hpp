#pragma once

#include "daemon/entries/eviction_plan.hpp"
#include "daemon/entries/version_table.hpp"

namespace tensorshm::daemon {

/// Moves names between the copies of their versions, in the catalog and the version table together.
/// It uses the replicated state as they do.
class Tiers {
 public:
  /// What the caller is to do once it has committed.
  struct Aftermath {
    bool is_empty() const { return retired.leases.empty(); }

    RetiredFds retired;
    std::vector<std::string> changed_names;
  };

  Tiers(ReplicatedState& state, Catalog& catalog, VersionTable& versions);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;

  /// Adds a copy that VersionTable::prepare() has made. Throws, and changes nothing, as
  /// Catalog::apply() does. The caller retires what the outcome names.
  Catalog::Outcome place(const protocol::Place& request, VersionTable::VersionState copy);
  /// Leaves the entry on the host to stay. False if that takes a copy.
  bool park(const std::string& name, Aftermath& after);
  /// Every victim on a GPU must have a spare.
  void carry_out(const EvictionPlan& plan, Aftermath& after);

  /// The least recently used first.
  std::vector<Resident> residents();
  VersionKey key_of(const std::string& name, WhichCopy which = WhichCopy::current) const;
  const VersionTable::VersionState& copy_of(const std::string& name,
                                            WhichCopy which = WhichCopy::current) const {
    return versions_.at(key_of(name, which));
  }
  /// Null if there is no such entry.
  const TierRecord* find(const std::string& name) const;
  protocol::Tier describe(const protocol::Listed& listed) const;
  /// Adds what could be evicted now, and what has been.
  void complete(protocol::Usage::Reply& usage);
  /// A sentence on the largest entries on a device, and who holds them.
  std::string describe_occupants(const DeviceKey& device);

 private:
  Catalog::Arrival arrival_of(const protocol::Place& request,
                              const VersionTable::VersionState& copy) const;
  void use_spare(const std::string& name, const std::optional<RegionRecord>& evicted_from,
                 Aftermath& after);
  void count(const DeviceKey& device, std::uint64_t EvictionsRecord::* what);

  ReplicatedState& state_;
  Catalog& catalog_;
  VersionTable& versions_;
  std::map<DeviceKey, EvictionsRecord> counts_;
};

}  // namespace tensorshm::daemon
