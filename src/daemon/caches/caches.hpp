#pragma once

#include "daemon/caches/cache.hpp"
#include "daemon/members/registry.hpp"

namespace tensorshm::daemon {

/// Answers the requests about block caches.
class Caches final : public Registry<Cache> {
 public:
  explicit Caches(Context& context);

  void on_removal(const std::string& name) override;

 private:
  void join(Call& call, const protocol::JoinCache& request);
};

}  // namespace tensorshm::daemon
