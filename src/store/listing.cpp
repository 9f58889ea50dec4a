#include "store/listing.hpp"

#include "backend/devices.hpp"
#include "backend/driver.hpp"
#include "client/account.hpp"
#include "client/fetched.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/memfd.hpp"
#include "protocol/tier_messages.hpp"

namespace tensorshm {
namespace {

Response<protocol::ListTiers> list_page(detail::Client& client, const protocol::List& request,
                                        bool& has_tiers, Seconds timeout) {
  try {
    if (has_tiers) return client.call(protocol::ListTiers{request}, {}, timeout);
  } catch (const Unsupported&) {
    has_tiers = false;
  }
  auto [page, manifests] = client.call(request, {}, timeout);
  const std::size_t count = page.versions.size();
  return {{std::move(page), std::vector<protocol::Tier>(count)}, std::move(manifests)};
}

/// Calls `visit(version, its tier, its manifest)` until that returns false.
template <class Visit>
void for_each_listed(const Store& store, std::string_view prefix, const Visit& visit,
                     Seconds timeout = forever) {
  if (prefix.size() > max_name_bytes) return;
  protocol::List request{std::string(prefix)};
  for (bool has_tiers = true;;) {
    const auto [reply, manifests] =
        list_page(*detail::Client::of(store), request, has_tiers, timeout);
    const auto& [page, tiers] = reply;
    if (manifests.size() != page.versions.size() || tiers.size() != page.versions.size())
      fail<FormatError>("a listing lacks a manifest");
    for (std::size_t i = 0; i < manifests.size(); ++i) {
      if (!visit(page.versions[i], tiers[i], manifests[i])) return;
    }
    if (!page.more || page.versions.empty()) return;
    request.after_name = page.versions.back().name;
    request.after_version = page.versions.back().version;
    request.after_moves = page.versions.back().moves;
  }
}

/// An entry that cannot be read is listed with no contents, and opening it gives the reason.
ManifestSummary summary_if_readable(const os::Fd& manifest) {
  try {
    return Manifest::decode_summary(os::MappedFile(manifest).content());
  } catch (const Unsupported&) {
    return {};
  } catch (const FormatError&) {
    return {};
  }
}

ListedVersion describe(const protocol::Listed& listed, const protocol::Tier& tier,
                       const os::Fd& manifest) {
  ManifestSummary summary = summary_if_readable(manifest);
  EntryInfo info{listed.name,
                 listed.version,
                 summary.nbytes,
                 summary.tensor_count,
                 {},
                 std::move(summary.metadata),
                 {},
                 tier.evictable};
  info.last_used += std::chrono::nanoseconds(tier.last_used_nanoseconds);
  if (!tier.spare.empty()) info.spares.push_back(to_string(Device::cpu()));
  if (tier.evicted_from) info.evicted_from = describe_device(*tier.evicted_from);
  for (const Region& region : summary.regions) info.devices.push_back(describe_device(region));
  std::ranges::sort(info.devices);
  info.devices.erase(std::ranges::unique(info.devices).begin(), info.devices.end());
  for (const auto& holder : listed.holders) info.holders.push_back({holder.pid, holder.command});
  return {std::move(info), listed.current, std::move(summary.regions), tier.spare, tier.evictions};
}

}  // namespace

std::vector<ListedVersion> list_versions(const Store& store, std::string_view prefix) {
  std::vector<ListedVersion> versions;
  for_each_listed(store, prefix,
                  [&](const protocol::Listed& listed, const auto& tier, const auto& manifest) {
                    // A name that was replaced between two pages is current in both.
                    for (auto at = versions.end(); listed.current && at != versions.begin();) {
                      if ((--at)->info.name != listed.name) break;
                      if (at->current) at = versions.erase(at);
                    }
                    versions.push_back(describe(listed, tier, manifest));
                    return true;
                  });
  return versions;
}

std::vector<EntryInfo> Store::list(std::string_view prefix) const {
  std::vector<EntryInfo> entries;
  for (ListedVersion& listed : list_versions(*this, prefix)) {
    if (listed.current) entries.push_back(std::move(listed.info));
  }
  return entries;
}

ListedVersion find_listed(const Store& store, std::string_view name) {
  check_name(name);
  std::optional<ListedVersion> found;
  for_each_listed(store, name,
                  [&](const protocol::Listed& listed, const auto& tier, const auto& manifest) {
                    if (listed.name != name) return false;
                    if (listed.current) found = describe(listed, tier, manifest);
                    return !found;
                  });
  if (!found) throw_no_entry(*detail::Client::of(store), name);
  return std::move(*found);
}

EntryInfo Store::info(std::string_view name) const { return find_listed(*this, name).info; }

std::map<std::string, MemoryUsage> Store::usage() const {
  const protocol::Usage::Reply account = client_->call(protocol::Usage{}).body;
  std::map<std::string, MemoryUsage> devices;
  try {
    for (const Backend* gpu : gpu::Driver::of(backend_for(Device::cuda()).device().kind).devices())
      devices[to_string(gpu->device())].limit_bytes = account.limit_of_each_gpu;
  } catch (const Unsupported&) {
    // There is no GPU.
  }
  for (const protocol::DeviceUsage& it : account.devices) {
    devices[describe_device({.kind = it.kind, .device_uuid = it.device_uuid})] = {
        it.used_bytes, it.evictable_bytes, it.limit_bytes};
  }
  return devices;
}

std::string describe_holders(const std::vector<Holder>& holders) {
  std::string text;
  for (const auto& [pid, command] : holders)
    text += fmt::format("{}{} ({})", text.empty() ? "" : ", ", pid, command);
  return text;
}

void wait_for_holders(const Store& store, std::string_view name, std::uint64_t version,
                      const os::Deadline& deadline, Seconds timeout) {
  std::vector<Holder> holders;
  const auto collect = [&](const protocol::Listed& listed, const auto& /*tier*/,
                           const auto& /*manifest*/) {
    if (listed.name != name || listed.version > version) return false;
    for (const auto& holder : listed.holders) holders.push_back({holder.pid, holder.command});
    return true;
  };
  const auto released = [&] {
    holders.clear();
    for_each_listed(store, name, collect, deadline.left());
    return holders.empty();
  };
  if (os::poll_until(deadline, released)) {
    wait_for_freeing(*detail::Client::of(store), deadline.left());
    return;
  }
  fail<Timeout>("{} is removed, but after {} s its memory is still held by process {}", quote(name),
                timeout.count(), describe_holders(holders));
}

Id daemon_id(const Store& store) {
  return detail::Client::of(store)->call(protocol::Status{}).body.daemon;
}

}  // namespace tensorshm
