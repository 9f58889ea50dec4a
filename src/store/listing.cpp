#include "store/listing.hpp"

#include "backend/devices.hpp"
#include "client/account.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/memfd.hpp"

namespace tensorshm {
namespace {

/// Calls `visit(version, its manifest)` until that returns false.
template <class Visit>
void for_each_listed(const Store& store, std::string_view prefix, const Visit& visit,
                     Seconds timeout = forever) {
  if (prefix.size() > max_name_bytes) return;
  protocol::List request{std::string(prefix)};
  for (;;) {
    const auto [page, manifests] = detail::Client::of(store)->call(request, {}, timeout);
    if (manifests.size() != page.versions.size()) fail<FormatError>("a listing lacks a manifest");
    for (std::size_t i = 0; i < manifests.size(); ++i) {
      if (!visit(page.versions[i], manifests[i])) return;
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

ListedVersion describe(const protocol::Listed& listed, const os::Fd& manifest) {
  ManifestSummary summary = summary_if_readable(manifest);
  EntryInfo info{listed.name,
                 listed.version,
                 summary.nbytes,
                 summary.tensor_count,
                 {},
                 std::move(summary.metadata),
                 {}};
  for (const Region& region : summary.regions) info.devices.push_back(describe_device(region));
  std::ranges::sort(info.devices);
  info.devices.erase(std::ranges::unique(info.devices).begin(), info.devices.end());
  for (const auto& holder : listed.holders) info.holders.push_back({holder.pid, holder.command});
  return {std::move(info), listed.current, std::move(summary.regions)};
}

}  // namespace

std::vector<ListedVersion> list_versions(const Store& store, std::string_view prefix) {
  std::vector<ListedVersion> versions;
  for_each_listed(store, prefix, [&](const protocol::Listed& listed, const os::Fd& manifest) {
    // A name that was replaced between two pages is current in both.
    for (auto at = versions.end(); listed.current && at != versions.begin();) {
      if ((--at)->info.name != listed.name) break;
      if (at->current) at = versions.erase(at);
    }
    versions.push_back(describe(listed, manifest));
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

std::string describe_holders(const std::vector<Holder>& holders) {
  std::string text;
  for (const auto& [pid, command] : holders)
    text += fmt::format("{}{} ({})", text.empty() ? "" : ", ", pid, command);
  return text;
}

void wait_for_holders(const Store& store, std::string_view name, std::uint64_t version,
                      const os::Deadline& deadline, Seconds timeout) {
  std::vector<Holder> holders;
  const auto collect = [&](const protocol::Listed& listed, const os::Fd& /*manifest*/) {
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
