#include "store/entry.hpp"

#include "backend/devices.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "memory/shared_table.hpp"

namespace tensorshm {

Fetched::Fetched(protocol::Current current, std::vector<os::Fd> fds)
    : current_(current), fds_(std::move(fds)) {
  if (fds_.empty()) fail<FormatError>("the daemon's reply lacks a manifest");
}

Manifest Fetched::manifest() const { return Manifest::decode(os::MappedFile(lease()).content()); }

std::vector<std::span<const os::Fd>> Fetched::segments(const ManifestSummary& summary) const {
  std::size_t count = 0;
  for (const Region& region : summary.regions)
    count += std::min(region.segment_count(), fds_.size());
  if (count >= fds_.size()) fail<FormatError>("it lacks a segment that its manifest names");
  std::vector<std::span<const os::Fd>> by_region;
  for (std::span<const os::Fd> rest = std::span(fds_).last(count);
       const Region& region : summary.regions) {
    rest = rest.subspan(by_region.emplace_back(rest.first(region.segment_count())).size());
  }
  return by_region;
}

Metadata Fetched::metadata() const {
  return Manifest::decode_summary(os::MappedFile(fds_[0]).content()).metadata;
}

Entry Fetched::open(const std::shared_ptr<detail::Client>& client, std::string_view name,
                    Access access) && {
  using Table = SharedTable<std::pair<Id, Access>, MappedVersion>;
  std::shared_ptr<MappedVersion> version;
  const auto map_for_all = [&] {
    version = map(client->directory(), name, access);
    // A write to copy-on-write pages must not reach whoever opens the version next.
    const bool is_private = access == Access::copy_on_write &&
                            std::ranges::any_of(version->mappings, &Mapping::has_host_memory);
    return is_private ? nullptr : version;
  };
  in_context([&] { return "cannot open " + quote(name); },
             [&] {
               Table& table = os::process_wide<Table>();
               if (auto common = table.find_or_make({current_.id, access}, map_for_all))
                 version = std::move(common);
             });
  return detail::Origin::make_entry(std::make_shared<detail::Hold>(std::move(version)),
                                    {client, std::string(name), current_});
}

std::shared_ptr<MappedVersion> Fetched::map(const std::filesystem::path& directory,
                                            std::string_view name, Access access) {
  auto version = MappedVersion::make(directory, name, manifest(), access == Access::write);
  const ManifestSummary& summary = version->manifest.summary;
  if (access == Access::write && !summary.writable) {
    fail<PermissionDenied>("it is read-only; its publisher must pass writable=True");
  }
  std::size_t lease_count = fds_.size();
  for (const std::span<const os::Fd> own : segments(summary)) {
    const Region& region = summary.regions[version->mappings.size()];
    version->add(Mapping::open(backend_for(region), region, own, access));
    lease_count -= own.size();
  }
  MappedVersion::hold(version, std::span(fds_).first(lease_count));
  return version;
}

const std::string& Entry::name() const noexcept { return origin_->name; }

std::uint64_t Entry::version() const noexcept { return origin_->current.version; }

bool Entry::stale() const { return origin_->is_stale(); }

std::shared_ptr<detail::Client> detail::Origin::open_client() const {
  if (!client->closed()) return client;
  return std::make_shared<Client>(ConnectOptions{client->directory(), false});
}

bool detail::Origin::is_stale() const {
  try {
    return open_client()->call(protocol::Stat{name}).body.id != current.id;
  } catch (const NotFound&) {
    return true;  // The daemon is gone, and the name with it.
  }
}

std::optional<Fetched> fetch(detail::Client& client, std::string_view name, Seconds patience,
                             std::optional<Id> known) {
  check_name(name);
  // Zero is the default, and must not fail because a busy machine is slow.
  if (patience == Seconds::zero()) patience = std::chrono::seconds(3);
  auto [current, fds] = client.call(protocol::Get{std::string(name), known}, {}, patience);
  if (current.version == 0 || current.id == known) return std::nullopt;
  return Fetched(current, std::move(fds));
}

std::optional<Fetched> fetch_other(detail::Client& client, std::string_view name,
                                   std::optional<Id> known, Seconds timeout) {
  const os::Deadline deadline(timeout);
  if (auto fetched = fetch(client, name, timeout, known)) return fetched;
  if (timeout == Seconds::zero()) return std::nullopt;
  auto response = client.try_call(protocol::Wait{{std::string(name), known}}, {}, deadline);
  if (!response) return std::nullopt;
  return Fetched(response->body, std::move(response->fds));
}

Fetched fetch_existing(detail::Client& client, std::string_view name, Seconds patience) {
  if (auto fetched = fetch(client, name, patience)) return std::move(*fetched);
  fail<NotFound>("there is no entry {} in {}; `tensorshm ls` shows what is there", quote(name),
                 quote(client.directory().native()));
}

Fetched fetch_or_wait(detail::Client& client, std::string_view name, Seconds timeout) {
  if (timeout == Seconds::zero()) return fetch_existing(client, name, timeout);
  if (auto fetched = fetch_other(client, name, std::nullopt, timeout)) return std::move(*fetched);
  fail<Timeout>("nobody published {} in {} within {} s", quote(name),
                quote(client.directory().native()), timeout.count());
}

}  // namespace tensorshm
