#include "daemon/entries/version_table.hpp"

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
constexpr std::size_t bytes_beside_a_name = 320;  // With its Tier.
// A page is cut once it passes this, and so are one version's holders: two of them fit a packet.
constexpr std::size_t listing_bytes = os::max_packet_bytes / 2 - 2048;

std::size_t encoded_bytes(const protocol::HolderRecord& holder) {
  return sizeof holder.pid + sizeof(std::uint64_t) + holder.command.size();
}

std::string record_name(const VersionKey& key) {
  return fmt::format("{}.{}/{}", key.version, key.moves, key.name);
}

/// Zero if it is no manifest.
std::uint32_t format_of(const os::Fd& manifest) {
  std::array<char, Manifest::format_end> start{};
  const std::size_t size = manifest.read_at(0, std::as_writable_bytes(std::span(start)));
  try {
    return Manifest::decode_format({start.data(), size});
  } catch (const FormatError&) {
    return 0;
  }
}

Footprint footprint_of(const ManifestSummary& summary, const os::Fd& manifest) {
  return {summary.regions, manifest.allocated_bytes()};
}

}  // namespace

void VersionTable::VersionState::describe(const ManifestSummary& summary) {
  layout = summary.regions;
  manifest_bytes = manifest->allocated_bytes();
  writable = summary.writable;
  is_own = summary.has_own_memory();
}

std::uint64_t VersionTable::VersionState::bytes_on(const DeviceKey& device) const {
  std::uint64_t bytes = 0;
  for (const Region& region : layout) bytes += device_of(region) == device ? region.bytes : 0;
  return bytes;
}

bool VersionTable::VersionState::is_held(std::optional<std::uint64_t> by) const {
  return by ? os::is_leased(*manifest, by)
            : os::is_leased_between(*manifest, 0, protocol::weak_leases);
}

VersionTable::VersionTable(Context& context)
    : state_(context.state),
      account_(context.account),
      leases_(context.leases),
      holders_(context.state),
      first_opens_(std::bit_cast<std::array<std::uint64_t, 2>>(os::random_id())[0]) {
  state_.for_each<VersionRecord>(
      [this](const auto& /*name*/, const auto& saved, const auto& fds) { restore(saved, fds); });
  holders_.finish_restoring();
}

void VersionTable::restore(const VersionRecord& saved, std::span<const os::SharedFd> fds) {
  const std::size_t leases_end = 1 + saved.sources.size();
  VersionState& version = versions_[saved.key];
  version.id = saved.id;
  version.manifest = fds[0];
  version.sources = saved.sources;
  version.source_leases.assign(fds.begin() + 1, fds.begin() + leases_end);
  version.nbytes = saved.nbytes;
  version.retired = saved.retired;
  const ManifestSummary summary = read_summary(*version.manifest);
  version.charge = account_.charge(footprint_of(summary, *version.manifest));
  version.describe(summary);
  version.last_used = os::time_of(*version.manifest);
  latest_use_ = std::max(latest_use_, version.last_used);
  version.is_whole =
      !saved.retired || fds.size() > 1 ||
      (summary.lenders.empty() && std::ranges::none_of(summary.regions, &Region::segment_count));
  std::vector<protocol::RegionPart> parts;
  for (const auto& [region, fd_count] : saved.parts) parts.push_back({region, fd_count});
  add_regions(version, parts, fds.subspan(leases_end), summary);
  for (std::uint64_t number : os::find_leases(*version.manifest)) {
    number %= protocol::weak_leases;
    if (number != 0) version.leases[number] = holders_.behind(number);
  }
  if (!saved.retired) return;
  os::end_lease(*version.manifest);
  forget_once_unheld(saved.key);
}

ManifestSummary VersionTable::read_summary(const os::Fd& manifest) const {
  constexpr std::uint64_t cheaper_to_map_bytes = 64 << 10;
  try {
    const std::uint64_t size = manifest.size_bytes();
    if (size > cheaper_to_map_bytes)
      return Manifest::decode_summary(os::MappedFile(manifest).content());
    std::string bytes(size, '\0');
    manifest.read_at(0, std::as_writable_bytes(std::span(bytes)));
    return Manifest::decode_summary(bytes);
  } catch (const Unsupported&) {
    if (!account_.has_limits()) return {};
    fail<Unsupported>(
        "the daemon runs release {}, which cannot count a manifest of format {} against its "
        "limits; run `tensorshm restart` from the client's installation",
        TENSORSHM_RELEASE, format_of(manifest));
  } catch (const FormatError&) {
    if (account_.has_limits()) throw;
    return {};
  }
}

void VersionTable::save(const VersionKey& key) {
  const VersionState& version = versions_.at(key);
  VersionRecord saved{key, version.id, version.nbytes, version.retired, version.sources};
  std::vector<os::SharedFd> fds{version.manifest};
  fds.insert(fds.end(), version.source_leases.begin(), version.source_leases.end());
  for (const auto& region : version.regions) {
    saved.parts.push_back({region->id, static_cast<std::uint32_t>(region->segments.size())});
    fds.insert(fds.end(), region->segments.begin(), region->segments.end());
  }
  state_.put(record_name(key), saved, std::move(fds));
}

void VersionTable::forget_once_unheld(const VersionKey& key) {
  retired_.insert(key);
  leases_.watch(versions_.at(key).manifest, [this, key] { return forget(key); });
}

RetiredFds VersionTable::forget(const VersionKey& key) {
  const VersionState version = std::move(versions_.extract(key).mapped());
  retired_.erase(key);
  state_.erase<VersionRecord>(record_name(key));
  RetiredFds retired{version.source_leases, {}, version.manifest->allocated_bytes()};
  retired.leases.push_back(version.manifest);
  for (const auto& region : version.regions) {
    if (region.use_count() > 1) continue;
    retired.fds.insert(retired.fds.end(), region->segments.begin(), region->segments.end());
    retired.nbytes += region->bytes;
  }
  return retired;
}

VersionTable::VersionState VersionTable::prepare(
    const protocol::Publish& publish, const std::vector<VersionKey>& sources,
    std::vector<os::Fd> fds, bool evictable,
    const std::function<void(const Footprint&)>& make_room) {
  if (fds.empty() || !os::is_sealed(fds.back()))
    fail<FormatError>("a manifest must be a sealed memfd");
  const ManifestSummary summary = read_summary(fds.back());
  if (evictable) {
    // Planning an eviction reads all of it, and must not fail then.
    protocol::check_evictable(Manifest::decode(os::MappedFile(fds.back()).content()).summary);
  }
  const Footprint footprint = footprint_of(summary, fds.back());
  if (make_room) make_room(footprint);
  account_.check_room(footprint);
  VersionState version;
  version.charge = account_.charge(footprint);
  version.manifest = os::share(os::take_lease(fds.back(), 0));
  version.nbytes = publish.nbytes;
  version.id = publish.id;
  version.describe(summary);
  std::vector<os::SharedFd> segments;
  for (os::Fd& fd : std::span(fds).first(fds.size() - 1))
    segments.push_back(os::share(std::move(fd)));
  add_regions(version, publish.regions, segments, summary);

  std::set<VersionKey> lenders;
  for (const VersionKey& key : sources) {
    const VersionState& source = versions_.at(key);
    lenders.insert(key);
    lenders.insert(source.sources.begin(), source.sources.end());
  }
  for (const VersionKey& key : lenders) {
    if (std::ranges::count(publish.lenders, versions_.at(key).id) == 0) continue;
    version.source_leases.push_back(
        lease(key, {publish.id, {::getpid(), "entry:" + publish.name}}));
    version.sources.push_back(key);
  }
  return version;
}

void VersionTable::add_regions(VersionState& version, std::span<const protocol::RegionPart> parts,
                               std::span<const os::SharedFd> fds, const ManifestSummary& summary) {
  if (regions_.size() >= prune_regions_at_) {
    std::erase_if(regions_, [](const auto& item) { return item.second.expired(); });
    prune_regions_at_ = 2 * regions_.size() + 16;
  }
  for (const auto& [id, fd_count] : parts) {
    if (fd_count > fds.size()) fail<FormatError>("a message lacks a segment");
    std::shared_ptr<const RegionFds> region = regions_[id].lock();
    if (!region) {
      if (fd_count == 0) fail<FormatError>("a message names a region that no entry has");
      const auto described = std::ranges::find(summary.regions, id, &Region::id);
      regions_[id] = region = std::make_shared<RegionFds>(
          RegionFds{id,
                    {fds.begin(), fds.begin() + fd_count},
                    described != summary.regions.end() ? described->bytes : version.nbytes});
    }
    version.regions.push_back(std::move(region));
    fds = fds.subspan(fd_count);
  }
}

void VersionTable::add(const VersionKey& key, VersionState version) {
  const bool is_new = versions_.emplace(key, std::move(version)).second;
  invariant(is_new, "a version is published once");
  save(key);
}

RetiredFds VersionTable::retire(const VersionKey& key) {
  VersionState& version = versions_.at(key);
  invariant(!version.retired, "a version is retired once");
  if (!os::is_leased(*version.manifest)) return forget(key);
  version.retired = true;
  save(key);
  forget_once_unheld(key);
  return {{version.manifest}};
}

RetiredFds VersionTable::retire(std::span<const VersionKey> keys) {
  RetiredFds all;
  for (const VersionKey& key : keys) all.add(retire(key));
  return all;
}

void VersionTable::rename(const VersionKey& key, const VersionKey& new_key) {
  state_.erase<VersionRecord>(record_name(key));
  add(new_key, std::move(versions_.extract(key).mapped()));
  if (!at(new_key).is_held()) return;
  for (auto& [slice, version] : versions_) {
    if (std::ranges::count(version.sources, key) == 0) continue;
    std::ranges::replace(version.sources, key, new_key);
    save(slice);
  }
}

void VersionTable::note_use(const VersionKey& key,
                            std::optional<std::chrono::system_clock::time_point> time) {
  if (!time) {
    time = latest_use_ =
        std::max(std::chrono::system_clock::now(), latest_use_ + std::chrono::nanoseconds(1));
  }
  VersionState& version = versions_.at(key);
  version.last_used = *time;
  os::set_time(*version.manifest, *time);
}

std::uint64_t VersionTable::host_copy_bytes(const VersionKey& key) {
  VersionState& version = versions_.at(key);
  if (!version.host_copy_bytes) {
    std::uint64_t bytes = 0;
    for (const auto used :
         Manifest::decode(os::MappedFile(*version.manifest).content()).used_bytes())
      bytes += round_up(used, ::getpagesize());
    version.host_copy_bytes = bytes;
  }
  return *version.host_copy_bytes;
}

std::uint64_t VersionTable::leaving_bytes() const {
  std::uint64_t bytes = 0;
  for (const VersionKey& key : retired_) {
    const VersionState& version = at(key);
    if (!version.is_held() && os::is_leased(*version.manifest)) bytes += version.bytes_on(the_host);
  }
  return bytes;
}

os::SharedFd VersionTable::lease(const VersionKey& key, const Peer& holder) {
  return lease(versions_.at(key), holder);
}

os::SharedFd VersionTable::lease(VersionState& version, const Peer& holder) {
  const Holders::Ref known = holders_.of(holder);
  if (version.leases.size() >= version.prune_at) prune(version);
  os::SharedFd lease = os::share(os::take_lease(*version.manifest, known->lease_number));
  version.leases[known->lease_number] = known;
  return lease;
}

std::optional<VersionKey> VersionTable::find(const std::string& name, const Id& id) const {
  for (auto at = versions_.lower_bound({name}); at != versions_.end() && at->first.name == name;
       ++at) {
    if (at->second.id == id) return at->first;
  }
  return std::nullopt;
}

std::vector<os::SharedFd> VersionTable::open(const VersionKey& key, const Peer& holder) {
  VersionState& version = versions_.at(key);
  std::vector<os::SharedFd> fds{lease(key, holder)};
  // From the moment when it has no lease, a publisher may use its memory for something else.
  if (version.retired && !(version.is_whole && os::is_leased(*fds[0]))) return {};
  ++version.opens;
  for (const VersionKey& source : version.sources) fds.push_back(lease(source, holder));
  for (const auto& region : version.regions) {
    fds.insert(fds.end(), region->segments.begin(), region->segments.end());
  }
  return fds;
}

protocol::List::Reply VersionTable::list(const protocol::List& request, const Catalog& catalog,
                                         std::vector<os::SharedFd>& manifests) {
  protocol::List::Reply page;
  std::size_t bytes = 0;
  const VersionKey after{request.after_name, request.after_version, request.after_moves};
  for (auto at = versions_.upper_bound(std::max(after, VersionKey{request.prefix, 0}));
       at != versions_.end() && at->first.name.starts_with(request.prefix); ++at) {
    if (page.versions.size() == versions_in_a_page || bytes > listing_bytes) {
      page.more = true;
      break;
    }
    auto& [key, version] = *at;
    const bool is_current = !version.retired && key != catalog.spare_of(key.name);
    protocol::Listed listed{key.name, key.version, key.moves, is_current, holders(key)};
    if (!is_current && listed.holders.empty()) continue;
    bytes += key.name.size() + bytes_beside_a_name;
    for (const protocol::HolderRecord& holder : listed.holders) bytes += encoded_bytes(holder);
    page.versions.push_back(std::move(listed));
    manifests.push_back(listable_manifest(version));
  }
  return page;
}

// One manifest that the first release cannot read would fail its whole listing.
os::SharedFd VersionTable::listable_manifest(const VersionState& version) {
  if (format_of(*version.manifest) == first_manifest_format) return version.manifest;
  Manifest stand_in;
  stand_in.summary.id = version.id;
  stand_in.summary.nbytes = version.nbytes;
  return os::share(os::make_sealed_memfd("tensorshm-manifest", stand_in.encode()));
}

void VersionTable::prune(VersionState& version) {
  std::erase_if(version.leases, [&](const auto& lease) {
    return !version.is_held(lease.first) &&
           !os::is_leased(*version.manifest, lease.first + protocol::weak_leases);
  });
  version.prune_at = 2 * version.leases.size() + 4;
}

std::vector<protocol::HolderRecord> VersionTable::holders(const VersionKey& key) {
  VersionState& version = versions_.at(key);
  prune(version);
  std::vector<protocol::HolderRecord> shown;
  std::size_t bytes = 0;
  for (const auto& [number, peer] : version.leases) {
    if (!version.retired && !version.is_held(number)) continue;
    bytes += encoded_bytes(peer->shown);
    if (bytes > listing_bytes) break;
    shown.push_back(peer->shown);
  }
  std::ranges::sort(shown, {}, &protocol::HolderRecord::pid);
  return shown;
}

}  // namespace tensorshm::daemon
