#include "store/draft.hpp"

#include <unistd.h>

#include "backend/devices.hpp"
#include "client/provenance.hpp"
#include "memory/copy.hpp"
#include "memory/staging_buffer.hpp"
#include "os/host_memory.hpp"
#include "tiers/room.hpp"

namespace tensorshm {

Unpublished::Unpublished(const Store& store, std::string_view name, Manifest layout,
                         const PutOptions& options, Lifetime lifetime)
    : publisher_(store, name, options),
      version_(MappedVersion::make(store.directory(), name, std::move(layout), true)) {
  ManifestSummary& summary = version_->manifest.summary;
  complete_summary(summary, options);
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < summary.regions.size(); ++i) {
    Region& region = summary.regions[i];
    if (region.bytes != 0 && !options.transient)
      check_outlives_creator(backend_for(region), "an entry");
    region.id = summary.own_region_id(i);
    bytes += region.bytes;
  }
  if (options.evictable) {
    protocol::check_evictable(summary);
    for (const Region& region : summary.regions)
      check_outlives_creator(backend_for(region), "an evictable entry", "pass evictable=False");
  }
  // A small put would take twice as long, and is counted in a moment anyway.
  constexpr std::uint64_t not_worth_reserving_bytes = 2 << 20;
  if (bytes <= (lifetime == Lifetime::one_call ? not_worth_reserving_bytes : 0)) {
    try {
      allocate();
      return;
    } catch (const OutOfMemory&) {
      // Entries may give way.
    }
  }
  using enum protocol::Reserve::Purpose;
  const bool is_brief = options.evictable && lifetime == Lifetime::one_call;
  // A draft may be abandoned, and must then have cost its name nothing.
  const bool needs_name = options.if_version || lifetime == Lifetime::draft;
  RoomRequest room(*detail::Client::of(store),
                   {summary.id, summary.regions, is_brief ? evictable : lasting,
                    needs_name ? std::string(name) : "",
                    round_up(version_->manifest.encoded_bytes(), ::getpagesize())});
  room.ask();
  room.allocate([this] { allocate(); });
  version_->reservation = room.take_lease();
  version_->reservation.keep_from_children();
}

void Unpublished::allocate() {
  auto [mappings, segments] = create_all(version_->manifest.summary.regions);
  for (const Region& region : version_->manifest.summary.regions) {
    // A GPU that was full has only now been tried out.
    if (region.has_token && !publisher_.is_transient())
      check_outlives_creator(backend_for(region), "an entry");
  }
  segments_ = std::move(segments);
  for (std::shared_ptr<Mapping>& mapping : mappings) version_->add(std::move(mapping));
}

void Unpublished::allocate_host_pages() const {
  for (std::size_t i = 0; i < segments_.size(); ++i) {
    if (version_->mappings[i]->has_host_memory())
      std::ranges::for_each(segments_[i], os::allocate_pages);
  }
}

void Unpublished::copy_regions(std::span<const std::shared_ptr<Mapping>> sources,
                               std::optional<StreamRef> stream) const {
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Mapping& mapping = *version_->mappings[i];
    // Devices round a region's size differently.
    const std::uint64_t bytes = std::min(mapping.range().size(), sources[i]->range().size());
    if (bytes == 0) continue;
    Backend& target = mapping.backend();
    if (stream && mapping.has_gpu_memory() && &sources[i]->backend() == &target &&
        target.streams().owns(*stream)) {
      target.kernels().copy(stream_on(target, *stream), mapping.range().data(),
                            sources[i]->range().data(), bytes);
      continue;
    }
    const TensorView view{sources[i]->range().data(),
                          {static_cast<std::int64_t>(bytes)},
                          DType::uint8,
                          sources[i]->backend().device()};
    const Piece piece{{0, bytes}, &view, true};
    copy_to_memory({}, {&piece, 1}, target, mapping.range().data());
  }
}

void Unpublished::zero() const {
  for (const auto& mapping : version_->mappings) {
    Backend& backend = mapping->backend();
    if (!backend.device().is_gpu() || mapping->range().empty()) continue;  // A memfd starts zeroed.
    const StagingBuffer::Borrowed staging = StagingBuffer::borrow(backend);
    backend.kernels().zero(staging->stream(), mapping->range());
    wait_for_stream(backend.device(), staging->stream());
  }
}

Response<protocol::Publish> Unpublished::publish(const protocol::Publish& request) {
  return publisher_.publish(version_->manifest.summary, seal_manifest(version_->manifest, mark_),
                            segments(), request);
}

std::uint64_t Unpublished::publish_and_unmap(const protocol::Publish& request) {
  version_->usage.quiet = true;
  for (std::size_t i = 0; i < segments_.size() && !version_->manifest.summary.writable; ++i) {
    for (const os::Fd& segment : segments_[i])
      version_->mappings[i]->backend().memory().freeze(segment);
  }
  return publish(request).body.version;
}

std::uint64_t Unpublished::publish_and_hold() {
  const bool writable = version_->manifest.summary.writable;
  allocate_host_pages();
  version_->writable = writable;
  for (std::size_t i = 0; i < segments_.size(); ++i) {
    Mapping::seal(version_->mappings[i], segments_[i], writable);
  }
  const Response<protocol::Publish> response = publish({.wants_lease = true});
  MappedVersion::hold(version_, response.fds);
  version_->reservation = {};
  return response.body.version;
}

Draft detail::DraftState::make_draft(Unpublished unpublished, bool is_filled) {
  if (!is_filled) unpublished.zero();
  auto hold = std::make_shared<Hold>(unpublished.version());
  return {std::move(hold), std::make_shared<DraftState>(std::move(unpublished))};
}

Draft create_slots(const Store& store, std::string_view name, std::span<const Slot> slots,
                   const PutOptions& options) {
  return detail::DraftState::make_draft(
      {store, name, lay_out(slots), options, Unpublished::Lifetime::draft});
}

std::uint64_t detail::DraftState::commit(std::optional<StreamRef> stream) {
  const std::lock_guard lock(mutex_);
  if (published_) fail<Closed>("the draft was committed already; create another");
  if (!unpublished_)
    fail<Closed>("the draft's commit failed; its tensors are intact, and can be put");
  if (unpublished_->version()->usage.stamp.inherited()) {
    fail<Closed>("a draft can be committed only by the process that created it");
  }
  for (const auto& mapping : unpublished_->version()->mappings) {
    Backend& backend = mapping->backend();
    stream ? wait_for_stream(backend.device(), *stream) : backend.streams().synchronize();
    if (!stream) drain_peers_now(backend);
  }
  const std::uint64_t version = std::exchange(unpublished_, std::nullopt)->publish_and_hold();
  published_ = true;
  return version;
}

std::uint64_t Draft::commit() { return state_->commit(std::nullopt); }

std::uint64_t Draft::commit(StreamRef stream) { return state_->commit(stream); }

}  // namespace tensorshm
