#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "daemon/catalog.hpp"
#include "daemon/holders.hpp"
#include "daemon/quota.hpp"

namespace tensorshm::daemon {

/// The descriptors behind the catalog's versions, and who holds a lease on each. A retired version
/// keeps only its manifest, and only while somebody holds it. It uses the ledger as Catalog does.
class Holdings {
 public:
  /// It is shared by the versions that lie in it.
  struct HeldRegion {
    Id id{};
    std::vector<SharedFd> segments;
  };

  struct Held {
    Id id{};
    SharedFd manifest;  ///< With the catalog's lease, until it is retired.
    std::vector<std::shared_ptr<const HeldRegion>> regions;
    std::vector<VersionKey> sources;  ///< The versions whose memory it borrows, at any remove.
    std::vector<SharedFd> source_leases;
    std::uint64_t nbytes = 0;
    bool retired = false;
    std::map<std::uint64_t, Holders::Ref> leases;
    std::size_t prune_at = 0;
    std::uint64_t opens = 0;
    std::vector<Quota::Charge> charges;
  };

  /// What a version kept alive while it had its name. Until the ledger is committed, a new server
  /// could give it that name again, so only then may its lease end.
  struct Remains {
    SharedFd manifest{};
    std::vector<SharedFd> fds{};
    std::uint64_t nbytes = 0;
  };

  Holdings(Ledger& ledger, Quota& quota);

  /// Throws OutOfMemory if the regions would pass a limit.
  void check_room(std::span<const Region> regions);

  /// Does all of adding a version that can fail. `fds` are the segments and then the manifest.
  Held prepare(const protocol::Publish& publish, const std::vector<VersionKey>& sources,
               std::vector<os::Fd> fds);
  void add(const VersionKey& key, Held held);
  Remains retire(const VersionKey& key);

  bool contains(const VersionKey& key) const { return versions_.contains(key); }
  SharedFd lease(const VersionKey& key, const Peer& holder);
  SharedFd lease(Held& held, const Peer& holder);
  /// What a reader needs: a lease, a lease on each source, and the segments.
  std::vector<SharedFd> open(const VersionKey& key, const Peer& holder);

  /// Tells whether a version has been opened between two calls, even across servers.
  std::uint64_t opens(const VersionKey& key) const {
    return first_opens_ + versions_.at(key).opens;
  }

  /// Appends each listed version's manifest to `manifests`.
  protocol::List::Reply list(const protocol::List& request, std::vector<SharedFd>& manifests);

  /// Forgets some of the retired versions that nobody holds any more. Its cost is bounded.
  void sweep(std::size_t most_checks = 16);

 private:
  struct Kept;

  void restore(const Kept& kept, std::span<const SharedFd> fds);
  /// A large manifest is a region of the host's itself. It is read only if there are limits.
  std::vector<Region> regions_to_count(const os::Fd& manifest) const;
  void save(const VersionKey& key);
  void forget(const VersionKey& key);
  /// Takes the regions' segments from the front of `fds`.
  void add_regions(Held& held, std::span<const protocol::RegionPart> parts,
                   std::span<const SharedFd> fds);
  static void prune(Held& held);
  static std::vector<protocol::HolderRecord> holders(Held& held);

  Ledger& ledger_;
  Quota& quota_;
  Holders holders_;
  std::map<VersionKey, Held> versions_;
  std::map<Id, std::weak_ptr<const HeldRegion>> regions_;
  std::size_t prune_regions_at_ = 0;
  std::deque<VersionKey> retired_;
  std::uint64_t first_opens_;
};

}  // namespace tensorshm::daemon
