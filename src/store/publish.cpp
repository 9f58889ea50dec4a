#include "store/publish.hpp"

#include "core/limits.hpp"
#include "os/process.hpp"
#include "protocol/if_version.hpp"
#include "tiers/publish.hpp"

namespace tensorshm {

Publisher::Publisher(const Store& store, std::string_view name, const PutOptions& options)
    : client_(detail::Client::of(store)),
      name_(name),
      if_version_(options.if_version),
      transient_(options.transient),
      placing_(options.evictable ? protocol::Placing::evictable : protocol::Placing::plain) {
  check_name(name);
  check_metadata(options.metadata);
  client_->check_open();
  if (options.evictable) client_->require(protocol::tiers_feature);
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
  request.name = name_;
  request.if_version = if_version_;
  if (transient_) request.owner = Identity::current().id();
  return send_publish(*client_, {std::move(request), placing_}, summary, manifest, segments);
}

}  // namespace tensorshm
