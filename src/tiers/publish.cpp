#include "tiers/publish.hpp"

#include "os/process.hpp"
#include "tiers/room.hpp"

namespace tensorshm {
namespace {

/// Fills in the request's regions too.
std::vector<int> descriptors_for(protocol::Publish& request, const ManifestSummary& summary,
                                 const os::Fd& manifest,
                                 std::span<const std::span<const os::Fd>> segments) {
  std::vector<int> fds;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Region& region = summary.regions[i];
    if (region.segment_count() == 0) continue;
    request.regions.push_back({region.id, static_cast<std::uint32_t>(segments[i].size())});
    for (const os::Fd& segment : segments[i]) fds.push_back(segment.get());
  }
  constexpr std::size_t most_regions = 2048;  // So that the request fits in a packet.
  constexpr std::size_t most_sources = 64;
  const std::size_t entries = std::max(request.sources.size(), request.lenders.size());
  if (request.regions.size() > most_regions || entries > most_sources) {
    fail<InvalidArgument>("the tensors lie in {} segments and {} entries; the limits are {} and {}",
                          request.regions.size(), entries, most_regions, most_sources);
  }
  fds.push_back(manifest.get());
  if (request.owner) fds.push_back(Identity::current().liveness_pipe().get());
  return fds;
}

Response<protocol::Publish> call(detail::Client& client, const protocol::Place& request,
                                 std::span<const int> fds) {
  if (request.placing == protocol::Placing::plain) return client.call(request.publish, fds);
  auto [reply, lease] = client.call(request, fds);
  return {reply.placed, std::move(lease)};
}

}  // namespace

protocol::Publish request_to_move(const protocol::Current& source, bool writable,
                                  std::span<const Region> regions) {
  const auto is_on_gpu = [](const Region& it) { return it.kind != DeviceKind::cpu; };
  return {.moved_from = source.id,
          .if_opens = writable ? std::optional(source.opens) : std::nullopt,
          .waits_for_freeing = std::ranges::any_of(regions, is_on_gpu)};
}

Response<protocol::Publish> send_publish(detail::Client& client, protocol::Place request,
                                         const ManifestSummary& summary, const os::Fd& manifest,
                                         std::span<const std::span<const os::Fd>> segments) {
  protocol::Publish& publish = request.publish;
  publish.request = Identity::current().next_request();
  publish.id = summary.id;
  publish.nbytes = summary.nbytes;
  publish.lenders = summary.lenders;
  const std::vector<int> fds = descriptors_for(publish, summary, manifest, segments);
  // No room is reserved for small entries, for pools' memory or for manifests.
  std::optional<RoomRequest> room;
  for (int tries = 0;; ++tries) {
    try {
      return call(client, request, fds);
    } catch (const OutOfMemory&) {
      if (tries == 8) throw;
    }
    using enum protocol::Reserve::Purpose;
    const bool needs_name = publish.if_version || publish.moved_from;
    room.emplace(client,
                 protocol::Reserve{os::random_id(), summary.regions,
                                   request.placing == protocol::Placing::spare ? spare : lasting,
                                   needs_name ? publish.name : "", manifest.allocated_bytes()});
    room->ignore_devices();
    room->ask();
  }
}

}  // namespace tensorshm
