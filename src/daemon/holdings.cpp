#include "daemon/holdings.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <set>

#include "core/fail.hpp"
#include "os/lease.hpp"
#include "os/memfd.hpp"
#include "os/process.hpp"
#include "os/socket.hpp"

namespace tensorshm::daemon {
namespace {

constexpr std::size_t versions_in_a_page = 16;
// A page is cut once it passes this, and so are one version's holders: two of them fit a packet.
constexpr std::size_t listing_bytes = os::max_packet_bytes / 2 - 2048;
// So that an entry can be as large as the host's limit, and a full host leaves the GPUs usable.
constexpr std::uint64_t uncounted_manifest_bytes = 64 << 10;

std::size_t encoded_bytes(const protocol::HolderRecord& holder) {
  return sizeof holder.pid + sizeof(std::uint64_t) + holder.command.size();
}

const std::string version_prefix = "version/";

std::string ledger_key(const VersionKey& key) {
  return fmt::format("{}{}.{}/{}", version_prefix, key.version, key.moves, key.name);
}

}  // namespace

/// Its descriptors are the manifest, the leases on its sources, and the segments.
struct Holdings::Kept {
  VersionKey key;
  Id id{};
  std::uint64_t nbytes = 0;
  bool retired = false;
  std::vector<VersionKey> sources;
  std::vector<protocol::RegionPart> regions{};
  static auto fields(auto& self) {
    return std::tie(self.key, self.id, self.nbytes, self.retired, self.sources, self.regions);
  }
};

Holdings::Holdings(Ledger& ledger, Quota& quota)
    : ledger_(ledger),
      quota_(quota),
      holders_(ledger),
      first_opens_(std::bit_cast<std::array<std::uint64_t, 2>>(os::random_id())[0]) {
  ledger.for_each<Kept>(version_prefix, [this](const auto& /*key*/, const Kept& kept,
                                               const auto& fds) { restore(kept, fds); });
  holders_.finish_restoring();
}

void Holdings::restore(const Kept& kept, std::span<const SharedFd> fds) {
  const std::size_t leases_end = 1 + kept.sources.size();
  if (fds.size() < leases_end) fail<FormatError>("a kept version lacks a descriptor");
  Held& held = versions_[kept.key];
  held.id = kept.id;
  held.manifest = fds[0];
  held.sources = kept.sources;
  held.source_leases.assign(fds.begin() + 1, fds.begin() + leases_end);
  held.nbytes = kept.nbytes;
  held.retired = kept.retired;
  held.charges = quota_.charge(regions_to_count(*held.manifest));
  add_regions(held, kept.regions, fds.subspan(leases_end));
  for (const std::uint64_t number : os::find_leases(*held.manifest)) {
    if (number != 0) held.leases[number] = holders_.behind(number);
  }
  if (!kept.retired) return;
  os::end_lease(*held.manifest);
  retired_.push_back(kept.key);
}

std::vector<Region> Holdings::regions_to_count(const os::Fd& manifest) const {
  if (!quota_.has_limits()) return {};
  ManifestSummary summary = Manifest::decode_summary(os::MappedFile(manifest).content());
  if (const std::uint64_t bytes = manifest.size_bytes(); bytes > uncounted_manifest_bytes) {
    summary.regions.push_back({.id = summary.id, .bytes = bytes});
  }
  return std::move(summary.regions);
}

void Holdings::check_room(std::span<const Region> regions) {
  try {
    quota_.check(regions);
  } catch (const OutOfMemory&) {
    sweep(retired_.size());
    quota_.check(regions);
  }
}

void Holdings::save(const VersionKey& key) {
  const Held& held = versions_.at(key);
  Kept kept{key, held.id, held.nbytes, held.retired, held.sources};
  std::vector<SharedFd> fds{held.manifest};
  fds.insert(fds.end(), held.source_leases.begin(), held.source_leases.end());
  for (const auto& region : held.regions) {
    kept.regions.push_back({region->id, static_cast<std::uint32_t>(region->segments.size())});
    fds.insert(fds.end(), region->segments.begin(), region->segments.end());
  }
  ledger_.put(ledger_key(key), kept, std::move(fds));
}

void Holdings::forget(const VersionKey& key) {
  ledger_.erase(ledger_key(key));
  versions_.erase(key);
}

Holdings::Held Holdings::prepare(const protocol::Publish& publish,
                                 const std::vector<VersionKey>& sources, std::vector<os::Fd> fds) {
  if (fds.empty() || !os::is_sealed(fds.back()))
    fail<FormatError>("a manifest must be a sealed memfd");
  const std::vector<Region> regions = regions_to_count(fds.back());
  check_room(regions);
  Held held;
  held.charges = quota_.charge(regions);
  held.manifest = share(os::take_lease(fds.back(), 0));
  held.nbytes = publish.nbytes;
  held.id = publish.id;
  std::vector<SharedFd> segments;
  for (os::Fd& fd : std::span(fds).first(fds.size() - 1)) segments.push_back(share(std::move(fd)));
  add_regions(held, publish.regions, segments);

  std::set<VersionKey> lenders;
  for (const VersionKey& key : sources) {
    const Held& source = versions_.at(key);
    lenders.insert(key);
    lenders.insert(source.sources.begin(), source.sources.end());
  }
  for (const VersionKey& key : lenders) {
    if (std::ranges::count(publish.lenders, versions_.at(key).id) == 0) continue;
    held.source_leases.push_back(lease(key, {publish.id, {::getpid(), "entry:" + publish.name}}));
    held.sources.push_back(key);
  }
  return held;
}

void Holdings::add_regions(Held& held, std::span<const protocol::RegionPart> parts,
                           std::span<const SharedFd> fds) {
  if (regions_.size() >= prune_regions_at_) {
    std::erase_if(regions_, [](const auto& item) { return item.second.expired(); });
    prune_regions_at_ = 2 * regions_.size() + 16;
  }
  for (const auto& [id, fd_count] : parts) {
    if (fd_count > fds.size()) fail<FormatError>("a message lacks a segment");
    std::shared_ptr<const HeldRegion> region = regions_[id].lock();
    if (!region) {
      if (fd_count == 0) fail<FormatError>("a message names a region that no entry has");
      regions_[id] = region =
          std::make_shared<HeldRegion>(HeldRegion{id, {fds.begin(), fds.begin() + fd_count}});
    }
    held.regions.push_back(std::move(region));
    fds = fds.subspan(fd_count);
  }
}

void Holdings::add(const VersionKey& key, Held held) {
  versions_[key] = std::move(held);
  save(key);
}

Holdings::Remains Holdings::retire(const VersionKey& key) {
  Held& held = versions_.at(key);
  Remains remains{held.manifest, std::exchange(held.source_leases, {}), held.nbytes};
  for (const auto& region : std::exchange(held.regions, {})) {
    remains.fds.insert(remains.fds.end(), region->segments.begin(), region->segments.end());
  }
  held.sources.clear();
  held.retired = true;
  if (os::is_leased(*held.manifest)) {
    retired_.push_back(key);
    save(key);
  } else {
    forget(key);
  }
  return remains;
}

SharedFd Holdings::lease(const VersionKey& key, const Peer& holder) {
  return lease(versions_.at(key), holder);
}

SharedFd Holdings::lease(Held& held, const Peer& holder) {
  const Holders::Ref known = holders_.of(holder);
  if (held.leases.size() >= held.prune_at) prune(held);
  SharedFd lease = share(os::take_lease(*held.manifest, known->lease_number));
  held.leases[known->lease_number] = known;
  return lease;
}

std::vector<SharedFd> Holdings::open(const VersionKey& key, const Peer& holder) {
  Held& held = versions_.at(key);
  ++held.opens;
  std::vector<SharedFd> fds{lease(key, holder)};
  for (const VersionKey& source : held.sources) fds.push_back(lease(source, holder));
  for (const auto& region : held.regions) {
    fds.insert(fds.end(), region->segments.begin(), region->segments.end());
  }
  return fds;
}

protocol::List::Reply Holdings::list(const protocol::List& request,
                                     std::vector<SharedFd>& manifests) {
  protocol::List::Reply page;
  std::size_t bytes = 0;
  const VersionKey after{request.after_name, request.after_version, request.after_moves};
  for (auto at = versions_.upper_bound(std::max(after, VersionKey{request.prefix, 0}));
       at != versions_.end() && at->first.name.starts_with(request.prefix); ++at) {
    if (page.versions.size() == versions_in_a_page || bytes > listing_bytes) {
      page.more = true;
      break;
    }
    auto& [key, held] = *at;
    protocol::Listed listed{key.name, key.version, key.moves, !held.retired, holders(held)};
    if (held.retired && listed.holders.empty()) continue;
    bytes += key.name.size() + 40;
    for (const protocol::HolderRecord& holder : listed.holders) bytes += encoded_bytes(holder);
    page.versions.push_back(std::move(listed));
    manifests.push_back(held.manifest);
  }
  return page;
}

void Holdings::sweep(std::size_t most_checks) {
  for (std::size_t left = std::min(retired_.size(), most_checks); left > 0; --left) {
    VersionKey key = std::move(retired_.front());
    retired_.pop_front();
    if (os::is_leased(*versions_.at(key).manifest)) {
      retired_.push_back(std::move(key));
    } else {
      forget(key);
    }
  }
}

void Holdings::prune(Held& held) {
  std::erase_if(held.leases,
                [&](const auto& lease) { return !os::is_leased(*held.manifest, lease.first); });
  held.prune_at = 2 * held.leases.size() + 4;
}

std::vector<protocol::HolderRecord> Holdings::holders(Held& held) {
  prune(held);
  std::vector<protocol::HolderRecord> shown;
  std::size_t bytes = 0;
  for (const auto& [number, peer] : held.leases) {
    bytes += encoded_bytes(peer->shown);
    if (bytes > listing_bytes) break;
    shown.push_back(peer->shown);
  }
  std::ranges::sort(shown, {}, &protocol::HolderRecord::pid);
  return shown;
}

}  // namespace tensorshm::daemon
