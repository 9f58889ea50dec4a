// Moving a version to another device.

#include "backend/devices.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/process.hpp"
#include "store/draft.hpp"
#include "store/entry.hpp"
#include "store/listing.hpp"
#include "tiers/publish.hpp"
#include "tiers/version_copy.hpp"

namespace tensorshm {
namespace {

// They would go on writing to the copy that no longer has the name.
void refuse_if_held(const Store& store, std::string_view name) {
  finish_releases();
  if (const std::vector<Holder> holders = store.info(name).holders; !holders.empty()) {
    fail<Conflict>("it is writable, and is held by process {}; have them close it or sleep",
                   describe_holders(holders));
  }
}

/// Gives the name to the entry's spare. False if it has none.
bool park(detail::Client& client, std::string_view name) {
  finish_releases();  // So that the GPU's memory is free when this returns.
  try {
    return client.call(protocol::Park{std::string(name)}).body.is_parked;
  } catch (const Unsupported&) {
    return false;
  }
}

/// For one region that goes to or from the host. This and the next give false if the name changed.
bool move_whole(detail::Client& client, std::string_view name, Fetched fetched,
                const Manifest& manifest, Backend& target, bool keep) {
  const Id id = os::random_id();
  const std::vector<Region> regions = VersionCopy::regions_on(target, manifest, id);
  VersionCopy copy(client, name, std::move(fetched), id, regions);
  RoomRequest room(client, {.id = id, .regions = regions, .name = std::string(name)});
  room.ask();
  room.allocate([&] { copy.allocate(); });
  return copy.finish(keep ? protocol::Placing::keeps_spare : protocol::Placing::plain).has_value();
}

bool move_tensors(const Store& store, std::string_view name, Fetched fetched,
                  const Manifest& manifest, Backend& target, bool keep) {
  const ManifestSummary& summary = manifest.summary;
  const protocol::Current source = fetched.current();
  PutDetails details{.mark = provenance_of(fetched.lease()).mark_for_copy()};
  std::optional<Entry> entry =
      open_entry(std::move(fetched), detail::Client::of(store), name, Access::read);
  NamedViews views;
  for (std::size_t i = 0; i < entry->size(); ++i) {
    views.emplace_back(entry->key(i), entry->tensor(i).view());
    details.storages.push_back(manifest.row(i).region + 1);
  }
  PutOptions options{target.device(), summary.metadata, summary.writable};
  // Each region is then copied as one storage, so that every distance stays.
  options.keep_views = summary.has_own_memory() && !summary.copied;
  Unpublished copy = Unpublished::copy_of(store, {}, name, views, options, details);
  if (options.keep_views) copy.version()->manifest.summary.nbytes = summary.nbytes;
  if (keep) copy.keep_spare();
  entry.reset();
  const protocol::Publish request = request_to_move(source, summary.writable, summary.regions);
  if (request.waits_for_freeing) finish_releases();
  try {
    copy.publish_and_unmap(request);
  } catch (const Conflict&) {
    return false;
  }
  return true;
}

bool try_to_move(const Store& store, std::string_view name, Backend& target, bool keep) {
  detail::Client& client = *detail::Client::of(store);
  if (!target.device().is_gpu() && park(client, name)) return true;
  std::optional<Fetched> fetched = fetch_existing(client, name, forever);
  const Manifest manifest = fetched->manifest();
  const ManifestSummary& summary = manifest.summary;
  const auto is_there = [&](const Region& it) {
    return it.kind == target.device().kind && it.device_uuid == target.uuid();
  };
  // One that was evicted just now has yet to be told to stay.
  if (std::ranges::all_of(summary.regions, is_there)) {
    if (!target.device().is_gpu() && fetched->current().must_ask()) park(client, name);
    return true;
  }
  check_outlives_creator(target, "an entry that is moved", "put a transient copy there");
  if (summary.writable) {
    if (!summary.has_own_memory())
      fail<Unsupported>("it is writable memory of its publisher's, whose writes would be lost");
    const protocol::Current seen = std::exchange(fetched, {})->current();
    refuse_if_held(store, name);
    fetched = fetch_existing(client, name, forever);
    if (fetched->current().id != seen.id || fetched->current().opens != seen.opens + 1)
      return false;
  }
  keep = keep && target.device().is_gpu();
  if (keep) client.require(protocol::tiers_feature);
  const bool is_whole = summary.has_own_memory() && summary.regions.size() == 1 &&
                        !summary.regions[0].raw &&
                        (summary.regions[0].kind == DeviceKind::cpu || !target.device().is_gpu());
  return is_whole ? move_whole(client, name, std::move(*fetched), manifest, target, keep)
                  : move_tensors(store, name, std::move(*fetched), manifest, target, keep);
}

}  // namespace

void Store::move(std::string_view name, Device device, const MoveOptions& options) const {
  Backend& target = backend_for(device);
  in_context(
      [&] { return fmt::format("cannot move {} to {}", quote(name), to_string(target.device())); },
      [&] {
        check_name(name);
        for (int tries = 0; tries < 3; ++tries) {
          if (try_to_move(*this, name, target, options.keep)) return;
        }
        fail<Conflict>(
            "it keeps being replaced, or opened for writing; try again when it is not in use");
      });
}

}  // namespace tensorshm
