#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "daemon/entries/catalog.hpp"
#include "daemon/entries/holders.hpp"
#include "daemon/server/context.hpp"

namespace tensorshm::daemon {

/// The descriptors behind the catalog's versions, and who holds a lease on each. A retired version
/// is kept while somebody holds it. It uses the replicated state as
/// Catalog does.
class VersionTable {
 public:
  /// It is shared by the versions that lie in it.
  struct RegionFds {
    Id id{};
    std::vector<os::SharedFd> segments;
    std::uint64_t bytes = 0;
  };

  struct VersionState {
    Id id{};
    os::SharedFd manifest;  ///< With the catalog's lease, until it is retired.
    std::vector<std::shared_ptr<const RegionFds>> regions;
    std::vector<VersionKey> sources;  ///< The versions whose memory it borrows, at any remove.
    std::vector<os::SharedFd> source_leases;
    std::uint64_t nbytes = 0;
    bool retired = false;
    std::map<std::uint64_t, Holders::Ref> leases;
    std::size_t prune_at = 0;
    std::uint64_t opens = 0;
    /// The first release keeps only the manifest of a retired version.
    bool is_whole = true;
    MemoryAccount::Charge charge;
  };

  explicit VersionTable(Context& context);
  VersionTable(const VersionTable&) = delete;
  VersionTable& operator=(const VersionTable&) = delete;

  /// Does all of adding a version that can fail. `fds` are the segments and then the manifest.
  VersionState prepare(const protocol::Publish& publish, const std::vector<VersionKey>& sources,
                       std::vector<os::Fd> fds);
  void add(const VersionKey& key, VersionState version);
  RetiredFds retire(const VersionKey& key);

  bool contains(const VersionKey& key) const { return versions_.contains(key); }
  os::SharedFd lease(const VersionKey& key, const Peer& holder);
  os::SharedFd lease(VersionState& version, const Peer& holder);
  /// Nothing if that version of the name is no longer kept.
  std::optional<VersionKey> find(const std::string& name, const Id& id) const;
  /// What a reader needs: a lease, a lease on each source, and the segments. Nothing for a retired
  /// version that nobody holds.
  std::vector<os::SharedFd> open(const VersionKey& key, const Peer& holder);

  /// Tells whether a version has been opened between two calls, even across servers.
  std::uint64_t opens(const VersionKey& key) const {
    return first_opens_ + versions_.at(key).opens;
  }

  /// Appends each listed version's manifest to `manifests`, in the format that all clients read.
  protocol::List::Reply list(const protocol::List& request, std::vector<os::SharedFd>& manifests);

 private:
  void restore(const VersionRecord& saved, std::span<const os::SharedFd> fds);
  /// It is empty for a manifest that cannot be read, which is refused if there are limits.
  ManifestSummary read_summary(const os::Fd& manifest) const;
  void save(const VersionKey& key);
  void forget_once_unheld(const VersionKey& key);
  RetiredFds forget(const VersionKey& key);
  /// Takes the regions' segments from the front of `fds`.
  void add_regions(VersionState& version, std::span<const protocol::RegionPart> parts,
                   std::span<const os::SharedFd> fds, const ManifestSummary& summary);
  static os::SharedFd listable_manifest(const VersionState& version);
  static void prune(VersionState& version);
  static std::vector<protocol::HolderRecord> holders(VersionState& version);

  ReplicatedState& state_;
  MemoryAccount& account_;
  LeaseWatcher& leases_;
  Holders holders_;
  std::map<VersionKey, VersionState> versions_;
  std::map<Id, std::weak_ptr<const RegionFds>> regions_;
  std::size_t prune_regions_at_ = 0;
  std::uint64_t first_opens_;
};

}  // namespace tensorshm::daemon
