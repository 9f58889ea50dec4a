#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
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
    /// From its manifest, if that can be read.
    std::vector<Region> layout;
    std::uint64_t manifest_bytes = 0;
    bool writable = false;
    bool is_own = false;  ///< As ManifestSummary::has_own_memory().
    /// The manifest has it too, as its time of change, so a use adds nothing to the state.
    std::chrono::system_clock::time_point last_used;
    /// What a copy of it on the host takes, once that has been asked for.
    std::optional<std::uint64_t> host_copy_bytes;

    void describe(const ManifestSummary& summary);
    bool is_on_gpu() const { return !layout.empty() && layout.back().kind != DeviceKind::cpu; }
    DeviceKey device() const { return is_on_gpu() ? device_of(layout.back()) : the_host; }
    std::uint64_t bytes_on(const DeviceKey& device) const;
    /// By anybody, or by the process with this lease number. A weak lease does not count.
    bool is_held(std::optional<std::uint64_t> by = std::nullopt) const;
  };

  explicit VersionTable(Context& context);
  VersionTable(const VersionTable&) = delete;
  VersionTable& operator=(const VersionTable&) = delete;

  /// Does all of adding a version that can fail. `fds` are the segments and then the manifest.
  VersionState prepare(const protocol::Publish& publish, const std::vector<VersionKey>& sources,
                       std::vector<os::Fd> fds, bool evictable = false,
                       const std::function<void(const Footprint&)>& make_room = {});
  void add(const VersionKey& key, VersionState version);
  RetiredFds retire(const VersionKey& key);
  RetiredFds retire(std::span<const VersionKey> keys);
  /// For a spare that gets the name.
  void rename(const VersionKey& key, const VersionKey& new_key);
  /// With no time, it is used now, which is later than every use before.
  void note_use(const VersionKey& key,
                std::optional<std::chrono::system_clock::time_point> time = std::nullopt);

  const VersionState& at(const VersionKey& key) const { return versions_.at(key); }
  const std::map<VersionKey, VersionState>& all() const { return versions_; }
  const std::set<VersionKey>& retired() const { return retired_; }
  /// Those of a retired version include whoever has a weak lease.
  std::vector<protocol::HolderRecord> holders(const VersionKey& key);
  std::uint64_t host_copy_bytes(const VersionKey& key);
  /// The host memory of retired versions that only weak leases keep.
  std::uint64_t leaving_bytes() const;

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
  /// A spare is listed only while it is held, as an old version.
  protocol::List::Reply list(const protocol::List& request, const Catalog& catalog,
                             std::vector<os::SharedFd>& manifests);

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

  ReplicatedState& state_;
  MemoryAccount& account_;
  LeaseWatcher& leases_;
  Holders holders_;
  std::map<VersionKey, VersionState> versions_;
  std::set<VersionKey> retired_;
  std::map<Id, std::weak_ptr<const RegionFds>> regions_;
  std::size_t prune_regions_at_ = 0;
  std::uint64_t first_opens_;
  std::chrono::system_clock::time_point latest_use_;
};

}  // namespace tensorshm::daemon
