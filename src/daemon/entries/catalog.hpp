#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/entries/last_versions.hpp"
#include "daemon/entries/records.hpp"
#include "daemon/failover/replicated_state.hpp"
#include "protocol/messages.hpp"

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
  };

  struct Outcome {
    protocol::Current result;             ///< The version that was published or removed.
    std::optional<VersionKey> retired{};  ///< The version that no longer has the name.
  };

  struct Ending {
    std::vector<VersionKey> retired;
    std::vector<std::string> unclaimed;
  };

  explicit Catalog(ReplicatedState& state);
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  Outcome apply(const protocol::Publish& publish);
  Outcome apply(const protocol::Remove& remove);
  protocol::Verdict apply(const protocol::Claim& claim);
  /// Of something that is kept elsewhere, so that a retry gets the same answer.
  void note_removal(const protocol::RequestId& request, protocol::NameKind kind);
  /// Removes the transient entries and the claims of an owner whose liveness pipe broke.
  Ending end_owner(const Id& owner);

  bool has_applied(const protocol::RequestId& request) const { return results_.contains(request); }
  /// Throws Conflict unless each source is the current version of its name.
  std::vector<VersionKey> resolve(const std::vector<protocol::Source>& sources) const;
  protocol::Current current(const std::string& name) const;
  std::optional<Id> claimant(const std::string& name) const;
  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  Entry entry_for(const protocol::Publish& publish) const;
  void check_version(const std::string& name, std::optional<std::uint64_t> wanted) const;
  std::optional<VersionKey> erase(const std::string& name);
  void remember(const protocol::RequestId& request, protocol::Current result);
  void add_result(std::uint64_t number, const protocol::RequestId& request,
                  protocol::Current result);

  ReplicatedState& state_;
  std::map<std::string, Entry> entries_;
  LastVersions last_versions_;
  std::map<std::string, Id> claims_;
  std::map<protocol::RequestId, protocol::Current> results_;
  // Each with its number in the replicated state, oldest first.
  std::deque<std::pair<std::uint64_t, protocol::RequestId>> recent_, of_quiet_clients_;
  std::uint64_t results_so_far_ = 0;
};

}  // namespace tensorshm::daemon
