#include "store/publish.hpp"

#include "core/limits.hpp"
#include "os/process.hpp"
#include "protocol/if_version.hpp"

namespace tensorshm {

Publisher::Publisher(const Store& store, std::string_view name, const PutOptions& options)
    : client_(detail::Client::of(store)),
      name_(name),
      if_version_(options.if_version),
      transient_(options.transient) {
  check_name(name);
  check_metadata(options.metadata);
  client_->check_open();
  if (if_version_) {
    protocol::check_version(name, client_->call(protocol::Stat{name_}).body.version, *if_version_);
  }
}

void complete_summary(ManifestSummary& summary, const PutOptions& options) {
  summary.id = os::random_id();
  summary.writable = options.writable;
  summary.metadata = options.metadata;
}

Response<protocol::Publish> Publisher::publish(const ManifestSummary& summary,
                                               const os::Fd& manifest,
                                               std::span<const std::span<const os::Fd>> segments,
                                               protocol::Publish request) const {
  Identity& self = Identity::current();
  request.request = self.next_request();
  request.name = name_;
  request.id = summary.id;
  request.nbytes = summary.nbytes;
  request.lenders = summary.lenders;
  request.if_version = if_version_;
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
  if (transient_) {
    request.owner = self.id();
    fds.push_back(self.liveness_pipe().get());
  }
  return client_->call(request, fds);
}

}  // namespace tensorshm
