#include "daemon/server/reservations.hpp"

namespace tensorshm::daemon {

Reservations::Reservations(ReplicatedState& state, MemoryAccount& account, LeaseWatcher& leases)
    : state_(state), account_(account), leases_(leases) {
  state.for_each<ReservationRecord>(
      [this](const auto& /*name*/, const auto& saved, const auto& fds) { keep(saved, fds[0]); });
}

void Reservations::add(const Id& id, const Footprint& footprint, const os::SharedFd& witness,
                       std::optional<CopyRecord> copy) {
  if (kept_.contains(id)) return;
  ReservationRecord saved{id, {}, footprint.overhead_bytes, std::move(copy)};
  for (const Region& region : footprint.regions)
    saved.regions.push_back(convert<RegionRecord>(region));
  keep(saved, witness);
  state_.put(scope_of(id), saved, {witness});
}

void Reservations::keep(const ReservationRecord& saved, const os::SharedFd& witness) {
  Footprint footprint{{}, saved.overhead_bytes};
  for (const RegionRecord& region : saved.regions)
    footprint.regions.push_back(convert<Region>(region));
  const auto on_end = [this, id = saved.id] {
    end(id);
    return RetiredFds{};
  };
  kept_[saved.id] = {saved, account_.charge(footprint), leases_.watch(witness, on_end)};
}

void Reservations::end(const Id& id) {
  const auto ended = kept_.extract(id);
  if (!ended) return;
  leases_.cancel(ended.mapped().ticket);
  state_.erase<ReservationRecord>(scope_of(id));
}

}  // namespace tensorshm::daemon
