// Moving a version to another device.

#include <fmt/ranges.h>

#include "backend/devices.hpp"
#include "core/text.hpp"
#include "memory/pipeline.hpp"
#include "store/draft.hpp"
#include "store/entry.hpp"
#include "store/listing.hpp"
#include "store/provenance.hpp"

namespace tensorshm {
namespace {

/// The largest entries on a device, and who holds them.
std::string describe_occupants(const Store& store, Device device) {
  constexpr std::size_t most_shown = 8;
  std::vector<ListedVersion> there = list_versions(store, "");
  std::erase_if(there, [&](const auto& it) {
    return std::ranges::count(it.info.devices, to_string(device)) == 0;
  });
  if (there.empty()) return fmt::format("No entry is on {}", to_string(device));
  std::ranges::sort(there, std::greater(), [](const auto& it) { return it.info.nbytes; });
  std::vector<std::string> parts;
  for (const auto& [info, current, regions] :
       std::span(there).first(std::min(there.size(), most_shown))) {
    parts.push_back(
        fmt::format("{}{} ({}), held by {}", current ? "" : "an old copy of ", quote(info.name),
                    format_bytes(info.nbytes),
                    info.holders.empty() ? "its name alone" : describe_holders(info.holders)));
  }
  return fmt::format("The largest entries on {} are {}", to_string(device), fmt::join(parts, "; "));
}

// They would go on writing to the copy that no longer has the name.
void refuse_if_held(const Store& store, std::string_view name) {
  finish_releases();
  for (const EntryInfo& info : store.list(name)) {
    if (info.name != name || info.holders.empty()) continue;
    fail<Conflict>("it is writable, and is held by process {}; have them close it or sleep",
                   describe_holders(info.holders));
  }
}

std::uint64_t used_bytes(const Manifest& manifest) {
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < manifest.size(); ++i) {
    const Manifest::Row& row = manifest.row(i);
    end =
        std::max(end, row.offset + reach_bytes(manifest.shape(i), manifest.strides(i), row.dtype));
  }
  return end;
}

/// Reads the segments as files, which spares mapping and then unmapping every page.
Unpublished read_from_host(const Store& store, std::string_view name, const Fetched& fetched,
                           const Manifest& manifest, const PutOptions& options) {
  const Placement placement = backend_for(*options.device).placement();
  Manifest layout = manifest;
  Region& region = layout.summary.regions.front();
  region = {.kind = placement.kind,
            .device_uuid = placement.device_uuid,
            .bytes = round_up(used_bytes(manifest), placement.granularity_bytes),
            .segment_bytes = round_up(entry_segment_bytes, placement.granularity_bytes)};
  Unpublished draft(store, name, std::move(layout), options);
  const Mapping& target = *draft.version()->mappings.front();
  const Region& source = manifest.summary.regions.front();
  const std::span<const os::Fd> segments = fetched.segments(manifest.summary).front();
  const Extent whole{0, std::min<std::uint64_t>(source.bytes, target.range().size())};
  upload(target.backend(), target.range().data(), {&whole, 1},
         [&](auto /*extent*/, auto from, Range out) {
           while (!out.empty()) {
             const std::size_t count =
                 segments[from / source.segment_bytes].read_at(from % source.segment_bytes, out);
             if (count == 0) fail<FormatError>("a segment is smaller than its manifest says");
             from += count;
             out = out.subspan(count);
           }
         });
  return draft;
}

Unpublished copy_elsewhere(const Store& store, std::string_view name, Fetched fetched,
                           const Manifest& manifest, PutOptions options) {
  const ManifestSummary& summary = manifest.summary;
  const std::vector<Region>& regions = summary.regions;
  if (summary.has_own_memory() && regions.size() == 1 && regions[0].kind == DeviceKind::cpu) {
    return read_from_host(store, name, fetched, manifest, options);
  }
  const Entry entry = std::move(fetched).open(detail::Client::of(store), name, Access::read);
  NamedViews views;
  PutDetails details;
  for (std::size_t i = 0; i < entry.size(); ++i) {
    views.emplace_back(entry.key(i), entry.tensor(i).view());
    details.storages.push_back(manifest.row(i).region + 1);
  }
  // Each region is then copied as one storage, so that every distance stays.
  options.keep_views = summary.has_own_memory() && !summary.copied;
  Unpublished copy = Unpublished::copy_of(store, {}, name, views, options, details);
  if (options.keep_views) copy.version()->manifest.summary.nbytes = summary.nbytes;
  return copy;
}

/// False if the name changed meanwhile.
bool try_to_move(const Store& store, std::string_view name, Backend& target) {
  detail::Client& client = *detail::Client::of(store);
  std::optional<Fetched> fetched = fetch_existing(client, name, forever);
  const Manifest manifest = fetched->manifest();
  const ManifestSummary& summary = manifest.summary;
  const auto is_there = [&](const Region& it) {
    return it.kind == target.device().kind && it.device_uuid == target.uuid();
  };
  if (std::ranges::all_of(summary.regions, is_there)) return true;
  check_outlives_creator(target, "an entry that is moved", "put a transient copy there");
  const Id id = fetched->current().id;
  std::optional<std::uint64_t> if_opens;
  if (summary.writable) {
    if (!summary.has_own_memory())
      fail<Unsupported>("it is writable memory of its publisher's, whose writes would be lost");
    if_opens = std::exchange(fetched, {})->current().opens + 1;
    refuse_if_held(store, name);
    fetched = fetch_existing(client, name, forever);
    if (fetched->current().id != id || fetched->current().opens != if_opens) return false;
  }
  const PutOptions options{target.device(), summary.metadata, summary.writable};
  const Provenance provenance = provenance_of(fetched->lease());
  Unpublished copy = copy_elsewhere(store, name, *std::exchange(fetched, {}), manifest, options);
  if (provenance.is_this_users) copy.set_mark(provenance.mark);
  // So that the GPU's memory is free when this returns. Nobody needs to wait for the host's.
  const bool leaves_gpu = std::ranges::any_of(
      summary.regions, [](const Region& it) { return it.kind != DeviceKind::cpu; });
  if (leaves_gpu) finish_releases();
  try {
    copy.publish_and_unmap(
        {.moved_from = id, .if_opens = if_opens, .waits_for_freeing = leaves_gpu});
  } catch (const Conflict&) {
    return false;
  }
  return true;
}

}  // namespace

void Store::move(std::string_view name, Device device) const {
  Backend& target = backend_for(device);
  in_context(
      [&] { return fmt::format("cannot move {} to {}", quote(name), to_string(target.device())); },
      [&] {
        try {
          for (int tries = 0; tries < 3; ++tries) {
            if (try_to_move(*this, name, target)) return;
          }
        } catch (const OutOfMemory& error) {
          fail<OutOfMemory>("{}. {}", error.what(), describe_occupants(*this, target.device()));
        }
        fail<Conflict>(
            "it keeps being replaced, or opened for writing; try again when it is not in use");
      });
}

}  // namespace tensorshm
