#include "tiers/version_copy.hpp"

#include "backend/devices.hpp"
#include "client/provenance.hpp"
#include "memory/pipeline.hpp"
#include "os/process.hpp"
#include "tiers/publish.hpp"
#include "tiers/registration.hpp"

namespace tensorshm {
namespace {

/// Reads the segments as files, which spares mapping and then unmapping every page.
void read_segments(const Region& source, std::span<const os::Fd> segments, const Mapping& target,
                   const Extent& extent) {
  upload(target.backend(), target.range().data(), {&extent, 1},
         [&](auto /*extent*/, auto from, Range out) {
           from += extent.offset;
           while (!out.empty()) {
             const std::size_t count =
                 segments[from / source.segment_bytes].read_at(from % source.segment_bytes, out);
             if (count == 0) fail<FormatError>("a segment is smaller than its manifest says");
             from += count;
             out = out.subspan(count);
           }
         });
}

}  // namespace

std::vector<Region> VersionCopy::regions_on(Backend& target, const Manifest& manifest,
                                            const Id& id) {
  const Placement placement = target.placement();
  std::vector<Region> regions;
  for (const std::uint64_t bytes : manifest.used_bytes()) {
    regions.push_back(
        placement.region(ManifestSummary{.id = id}.own_region_id(regions.size()), bytes));
  }
  return regions;
}

VersionCopy::VersionCopy(detail::Client& client, std::string_view name, Fetched source,
                         const Id& id, std::vector<Region> regions)
    : client_(client),
      name_(name),
      manifest_(source.manifest()),
      source_regions_(std::exchange(manifest_.summary.regions, std::move(regions))),
      memory_(released_after_work(std::make_unique<Memory>())) {
  if (source_regions_.size() != manifest_.summary.regions.size())
    fail<FormatError>("a copy must have as many regions as its source");
  for (const Region& region : manifest_.summary.regions)
    check_outlives_creator(backend_for(region), "an entry that is moved",
                           "put a transient copy there");
  manifest_.summary.id = id;
  memory_->source = std::move(source);
}

void VersionCopy::allocate() {
  std::tie(memory_->mappings, segments_) = create_all(manifest_.summary.regions);
}

void VersionCopy::copy_region(std::size_t index, bool keeps_source) {
  const Region& region = source_regions_[index];
  const Mapping& target = *memory_->mappings[index];
  const Fetched& source = memory_->source.value();
  const std::span<const os::Fd> segments = source.segments({.regions = source_regions_})[index];
  const std::uint64_t bytes = std::min<std::uint64_t>(region.bytes, target.range().size());
  if (bytes == 0) return;
  if (region.kind == DeviceKind::cpu) {
    std::uint64_t done = 0;
    if (target.has_gpu_memory()) {
      memory_->usage.gpus.push_back(&target.backend());
      done = copy_registered({source.lease(), region, segments, keeps_source}, target.backend(),
                             target.range().first(bytes));
    }
    return read_segments(region, segments, target, {done, bytes - done});
  }
  invariant(target.has_host_memory(), "the host is at one end of a copy");
  Backend& gpu = backend_for(region);
  const std::shared_ptr<Mapping> mapped =
      memory_->mappings.emplace_back(Mapping::reserve(gpu, region));
  mapped->fill(segments, Access::read);
  memory_->usage.gpus.push_back(&gpu);
  const void* const start = mapped->range().data();
  const Extent whole{0, bytes};
  download(gpu, {&start, 1}, {&whole, 1}, target.range().data());
}

std::optional<Fetched> VersionCopy::finish(protocol::Placing placing, bool hold) {
  const ManifestSummary& summary = manifest_.summary;
  const bool keeps_source = placing == protocol::Placing::keeps_spare && !summary.writable;
  for (std::size_t i = 0; i < segments_.size(); ++i) copy_region(i, keeps_source);
  const protocol::Current source = memory_->source.value().current();
  const Provenance provenance = provenance_of(memory_->source.value().lease());
  for (std::size_t i = 0; i < segments_.size() && !summary.writable; ++i) {
    for (const os::Fd& segment : segments_[i])
      backend_for(summary.regions[i]).memory().freeze(segment);
  }
  memory_->usage.quiet = true;
  memory_.reset();

  protocol::Publish request = request_to_move(source, summary.writable, source_regions_);
  request.name = name_;
  request.wants_lease = hold;
  if (request.waits_for_freeing && placing != protocol::Placing::spare) finish_releases();
  const std::vector<std::span<const os::Fd>> segments(segments_.begin(), segments_.end());
  os::Fd manifest = seal_manifest(manifest_, provenance.mark_for_copy());
  try {
    auto [current, fds] = send_publish(client_, {request, placing}, summary, manifest, segments);
    if (fds.empty() && hold) return std::nullopt;
    if (!hold) fds.push_back(std::move(manifest));
    for (std::vector<os::Fd>& own : segments_) std::ranges::move(own, std::back_inserter(fds));
    return Fetched(current, std::move(fds));
  } catch (const Conflict&) {
    return std::nullopt;
  }
}

bool make_spare(detail::Client& client, std::string_view name, Fetched victim) {
  const Id id = os::random_id();
  const auto regions = VersionCopy::regions_on(backend_for(Device::cpu()), victim.manifest(), id);
  RoomRequest room(client, {id, regions, protocol::Reserve::Purpose::spare});
  room.ask();
  VersionCopy copy(client, name, std::move(victim), id, regions);
  room.allocate([&] { copy.allocate(); });
  return copy.finish(protocol::Placing::spare).has_value();
}

}  // namespace tensorshm
