#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/entries/last_versions.hpp"
#include "daemon/entries/records.hpp"
#include "daemon/failover/replicated_state.hpp"
#include "protocol/tier_messages.hpp"

namespace tensorshm::daemon {

/// Which version each name stands for, and who is making it. It does no I/O: the same requests in
/// the same order give the same state. A refused request throws and changes nothing.
///
/// It starts from what the replicated state has, and puts every change there for the caller to
/// commit.
class Catalog {
 public:
  struct Entry {
    protocol::Current current;
    std::uint64_t nbytes = 0;
    std::optional<Id> owner;
    TierRecord tier{};
  };

  /// What becomes of a published copy, and of the one that had the name.
  struct Arrival {
    protocol::Placing placing = protocol::Placing::plain;
    /// With Placing::keeps_spare: that one is the spare, and not the one that there is already.
    bool leaves_host = false;
    /// With Placing::plain, it makes the move an eviction.
    std::optional<RegionRecord> evicted_from{};
  };

  struct Outcome {
    protocol::Current result;             ///< The version that was published or removed.
    std::optional<VersionKey> retired{};  ///< The version that no longer has the name.
    std::optional<VersionKey> dropped_spare{};

    std::vector<VersionKey> all_retired() const;
  };

  struct Ending {
    std::vector<VersionKey> retired;
    std::vector<VersionKey> dropped_spares;
    std::vector<std::string> unclaimed;
  };

  explicit Catalog(ReplicatedState& state);
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  Outcome apply(const protocol::Publish& publish) { return apply(publish, Arrival{}); }
  Outcome apply(const protocol::Publish& publish, const Arrival& arrival);
  Outcome apply(const protocol::Remove& remove);
  protocol::Verdict apply(const protocol::Claim& claim);
  /// Of something that is kept elsewhere, so that a retry gets the same answer.
  void note_removal(const protocol::RequestId& request, protocol::NameKind kind);
  /// Removes the transient entries and the claims of an owner whose liveness pipe broke.
  Ending end_owner(const Id& owner);

  /// Gives the name to the entry's spare, which it must have, under a new key.
  Outcome use_spare(const std::string& name, const std::optional<RegionRecord>& evicted_from);
  /// An evicted entry stays on the host from now on.
  void settle(const std::string& name);
  /// The entry must have one.
  VersionKey drop_spare(const std::string& name);
  /// The entry must exist.
  Outcome erase(const std::string& name);

  /// Throws as apply() would for its name, `if_version` and `moved_from`.
  void check_conditions(const protocol::Publish& publish) const;
  bool has_applied(const protocol::RequestId& request) const { return results_.contains(request); }
  /// Throws Conflict unless each source is the current version of its name.
  std::vector<VersionKey> resolve(const std::vector<protocol::Source>& sources) const;
  protocol::Current current(const std::string& name) const;
  std::optional<Id> claimant(const std::string& name) const;
  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// The entries that are evictable or have a spare.
  const std::set<std::string>& tiered() const { return tiered_; }
  std::optional<VersionKey> spare_of(const std::string& name) const;

 private:
  Outcome add_version(const protocol::Publish& publish, bool evictable);
  Outcome add_copy(const protocol::Publish& publish, const Arrival& arrival);
  void save(const std::string& name);
  void check_version(const std::string& name, std::optional<std::uint64_t> wanted) const;
  void remember(const protocol::RequestId& request, protocol::Current result);
  void add_result(std::uint64_t number, const protocol::RequestId& request,
                  protocol::Current result);

  ReplicatedState& state_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> tiered_;
  LastVersions last_versions_;
  std::map<std::string, Id> claims_;
  std::map<protocol::RequestId, protocol::Current> results_;
  // Each with its number in the replicated state, oldest first.
  std::deque<std::pair<std::uint64_t, protocol::RequestId>> recent_, of_quiet_clients_;
  std::uint64_t results_so_far_ = 0;
};

}  // namespace tensorshm::daemon
