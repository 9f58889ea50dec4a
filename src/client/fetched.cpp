#include "client/fetched.hpp"

#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/memfd.hpp"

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
  throw_no_entry(client, name);
}

void throw_no_entry(const detail::Client& client, std::string_view name) {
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
