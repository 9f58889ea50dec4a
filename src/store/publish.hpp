#pragma once

#include <span>
#include <string>
#include <vector>

#include "client/client.hpp"
#include "core/manifest.hpp"
#include "protocol/tier_messages.hpp"
#include "tensorshm/store.hpp"

namespace tensorshm {

/// The daemon's side of publishing, whoever owns the memory.
class Publisher {
 public:
  /// Checks the name and the options, so that a call that is bound to fail does no work first.
  Publisher(const Store& store, std::string_view name, const PutOptions& options);

  /// `segments` has the descriptors of each region, or none for one that a source has. The rest of
  /// `request` is filled in here.
  Response<protocol::Publish> publish(const ManifestSummary& summary, const os::Fd& manifest,
                                      std::span<const std::span<const os::Fd>> segments,
                                      protocol::Publish request) const;
  bool is_transient() const { return transient_; }
  /// For a move to a GPU.
  void keep_spare() { placing_ = protocol::Placing::keeps_spare; }

 private:
  std::shared_ptr<detail::Client> client_;
  std::string name_;
  std::optional<std::uint64_t> if_version_;
  bool transient_;
  protocol::Placing placing_;
};

/// Gives a manifest its id and the options.
void complete_summary(ManifestSummary& summary, const PutOptions& options);

}  // namespace tensorshm
