#include "daemon/entries/eviction_plan.hpp"

#include <algorithm>
#include <ranges>
#include <set>

namespace tensorshm::daemon {
namespace {

bool may_drop_spare(const Resident& it, const MayTake& may_take) {
  return it.has_spare && may_take(it, WhichCopy::spare);
}

bool may_remove(const Resident& it, const MayTake& may_take) {
  return it.device == the_host && it.evictable && may_take(it, WhichCopy::current);
}

/// For a copy that leaves the host. False if that wins nothing.
bool credit(Demand& host, const Resident& it, std::int64_t bytes) {
  const std::int64_t overhead_bytes = std::min(host.overhead_bytes, it.manifest_bytes);
  host.overhead_bytes -= overhead_bytes;
  host.room_bytes += bytes + overhead_bytes;
  return bytes + overhead_bytes != 0;
}

/// What the host can have for victims, if all that can go does.
std::int64_t room_for_victims(Demand host, std::span<const Resident> residents,
                              const MayTake& may_take) {
  for (const Resident& it : residents) {
    if (may_drop_spare(it, may_take)) credit(host, it, it.spare_bytes);
    if (may_remove(it, may_take)) credit(host, it, it.bytes);
  }
  return host.room_bytes - host.wanted_bytes;
}

void clear_gpus(Demands& demands, std::span<const Resident> residents, const MayTake& may_take,
                EvictionPlan& plan) {
  Demand& host = demands.at(the_host);
  std::optional<std::int64_t> left;
  for (const Resident& it : residents) {
    const auto gpu = demands.find(it.device);
    if (it.device == the_host || gpu == demands.end() || !gpu->second.is_short()) continue;
    if (!it.evictable || it.bytes == 0 || !may_take(it, WhichCopy::current)) continue;
    if (!left) left = room_for_victims(host, residents, may_take);
    // A victim's spare can no longer be dropped, which costs as much as making one.
    if (!it.has_spare || may_drop_spare(it, may_take)) {
      const bool needs_host = !it.has_spare || host.wanted_bytes != 0;
      if (needs_host && it.spare_bytes > *left) continue;
      *left -= it.spare_bytes;
    }
    if (!it.has_spare) host.wanted_bytes += it.spare_bytes;
    gpu->second.room_bytes += it.bytes;
    plan.to_host.push_back(&it);
  }
}

void clear_host(Demand& host, std::span<const Resident> residents, const MayTake& may_take,
                EvictionPlan& plan) {
  const std::set<const Resident*> victims(plan.to_host.begin(), plan.to_host.end());
  for (const Resident& it : residents) {
    if (!host.is_short() || victims.contains(&it) || !may_drop_spare(it, may_take)) continue;
    if (credit(host, it, it.spare_bytes)) plan.dropped_spares.push_back(&it);
  }
  for (const Resident& it : residents) {
    if (!host.is_short() || !may_remove(it, may_take)) continue;
    if (credit(host, it, it.bytes)) plan.removed.push_back(&it);
  }
}

}  // namespace

std::optional<EvictionPlan> plan_eviction(Demands demands, std::span<const Resident> residents,
                                          const MayTake& may_take) {
  EvictionPlan plan;
  clear_gpus(demands, residents, may_take, plan);
  clear_host(demands.at(the_host), residents, may_take, plan);
  if (std::ranges::any_of(demands | std::views::values, &Demand::is_short)) return std::nullopt;
  return plan;
}

}  // namespace tensorshm::daemon
