// Publishing with no copy.

#include <algorithm>
#include <set>

#include "backend/devices.hpp"
#include "client/provenance.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "memory/copy.hpp"
#include "memory/publications.hpp"
#include "os/host_memory.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"
#include "store/origins.hpp"
#include "store/publish.hpp"

namespace tensorshm {
namespace {

using namespace std::chrono_literals;

/// A killed reader's kernels go on for some milliseconds after its lease has ended. Memory that
/// they could write, and that only its framework can retire, is kept for this long.
constexpr auto grace_after_writers = 1s;

/// Builds the manifest of memory that exists already.
class SharedVersion {
 public:
  SharedVersion(detail::Client& client, const PutOptions& options)
      : finder_(client), options_(options) {}

  void add(const std::string& key, const Tensor& tensor, const TensorView& view, bool tied) {
    check_key(key);
    if (options_.device && &backend_for(*options_.device) != &backend_for(view.device)) {
      fail<Unsupported>("it is on {}, and moving it to {} takes a copy", to_string(view.device),
                        to_string(*options_.device));
    }
    if (tensor.nbytes() == 0) {
      manifest.add(key, view.dtype, view.shape, row_major_strides(view.shape),
                   empty_region(view.device));
      return;
    }
    Dims strides = view.strides;
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      if (strides[axis] >= 0) continue;
      if (view.shape[axis] != 1) fail<Unsupported>("it has a negative stride; let it be copied");
      strides[axis] = 1;
    }
    if (reinterpret_cast<std::uintptr_t>(view.data) % element_bytes(view.dtype) != 0) {
      fail<Unsupported>("it is not aligned for {}; let it be copied", to_string(view.dtype));
    }
    const MemoryOrigin origin = finder_.find(view);
    check(origin);
    manifest.add(key, view.dtype, view.shape, strides, region_of(origin));
    manifest.set_offset(manifest.size() - 1, origin.offset);
    if (!tied) manifest.summary.nbytes += tensor.nbytes();
    if (origin.entry) {
      manifest.set_lender(manifest.size() - 1, origin.lender);
      return add_source(*origin.entry);
    }
    owners->push_back(tensor);
    if (origin.pool)
      pooled_.emplace_back(origin.pool->pool, view.data,
                           reach_bytes(view.shape, strides, view.dtype));
    has_raw_ = has_raw_ || origin.region.raw.has_value();
  }

  /// Tells the pools, and gives the time that must pass so that a dead reader's writes harm nobody.
  std::chrono::milliseconds claim_blocks() const {
    bool all_retired = !has_raw_;
    for (const auto& [pool, address, bytes] : pooled_)
      all_retired = pool->publish(address, bytes, options_.writable) && all_retired;
    return all_retired || !options_.writable ? 0ms : grace_after_writers;
  }

  Manifest manifest;
  std::vector<std::span<const os::Fd>> segments;
  std::vector<protocol::Source> sources;
  std::shared_ptr<std::vector<Tensor>> owners = std::make_shared<std::vector<Tensor>>();

 private:
  void check(const MemoryOrigin& origin) const {
    if (origin.region.raw && !options_.transient) {
      if (origin.region.has_token) check_outlives_creator(backend_for(origin.region), "an entry");
      fail<Unsupported>(
          "its memory comes from cudaMalloc (as with PyTorch's default allocator), which ends with "
          "its process; pass transient=True, or allocate it with tensorshm.Pool or under "
          "tensorshm.torch.shared_allocations()");
    }
    if (origin.entry && options_.writable && !origin.entry->writable) {
      fail<PermissionDenied>("it is read-only here; open {} with writable=True first",
                             quote(origin.entry->name));
    }
  }

  std::uint32_t region_of(const MemoryOrigin& origin) {
    const auto [found, is_new] = regions_.try_emplace(origin.region.id, segments.size());
    if (is_new) {
      manifest.summary.regions.push_back(origin.region);
      segments.emplace_back();
      if (origin.pool) segments.back() = kept_segments_.emplace_back(origin.pool->segment)->fds;
      if (origin.region.kind == DeviceKind::cpu)
        std::ranges::for_each(segments.back(), os::allocate_pages);
    }
    return found->second;
  }

  std::uint32_t empty_region(Device device) {
    Backend& backend = backend_for(device);
    const auto [found, is_new] = empty_ids_.try_emplace(&backend);
    if (is_new) found->second = os::random_id();
    return region_of({{found->second, backend.device().kind, backend.uuid(), 0, 1}});
  }

  void add_source(const MappedVersion& version) {
    const Id& id = version.manifest.summary.id;
    if (std::ranges::count(sources, id, &protocol::Source::id) == 0)
      sources.push_back({version.name, id});
  }

  OriginFinder finder_;
  const PutOptions& options_;
  std::map<Id, std::uint32_t> regions_;
  std::map<Backend*, Id> empty_ids_;
  std::vector<std::shared_ptr<const detail::SharedSegment>> kept_segments_;
  std::vector<std::tuple<std::shared_ptr<detail::PoolCore>, const void*, std::uint64_t>> pooled_;
  bool has_raw_ = false;
};

}  // namespace

std::uint64_t Store::share(StreamRef stream, std::string_view name, const NamedTensors& tensors,
                           const PutOptions& options) const {
  if (options.evictable) protocol::check_evictable({.copied = false});
  const Publisher publisher(*this, name, options);
  check_tensor_count(tensors.size());
  release_some_unheld_publications();
  std::vector<TensorView> views;
  std::vector<const TensorView*> pointers;
  views.reserve(tensors.size());
  for (const auto& [key, tensor] : tensors) pointers.push_back(&views.emplace_back(tensor.view()));
  const auto ties = find_ties(pointers);

  SharedVersion version(*client_, options);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    in_context(
        [&] {
          return fmt::format("cannot share tensor {} without a copy", quote(tensors[i].first));
        },
        [&] { version.add(tensors[i].first, tensors[i].second, views[i], ties[i].has_value()); });
  }
  ManifestSummary& summary = version.manifest.summary;
  version.manifest.sort_keys();
  summary.copied = false;
  complete_summary(summary, options);
  std::set<Backend*> devices;
  for (const Region& region : summary.regions) devices.insert(&backend_for(region));
  for (Backend* device : devices) wait_for_stream(device->device(), stream_on(*device, stream));

  os::Fd manifest = seal_manifest(version.manifest);
  // This is what the daemon is sent, and it protects the memory until the daemon has its own.
  const os::Fd lease = os::take_lease(manifest, 0);
  if (!version.owners->empty()) {
    keep_while_leased(std::move(manifest), version.owners, version.claim_blocks());
  }
  const protocol::Publish request{.sources = version.sources};
  return publisher.publish(summary, lease, version.segments, request).body.version;
}

}  // namespace tensorshm
