#include "daemon/entries/evictor.hpp"

#include <ranges>

#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/lease.hpp"

namespace tensorshm::daemon {
namespace {

using namespace std::chrono_literals;
using Purpose = protocol::Reserve::Purpose;

// After this, whoever has a weak lease is taken to be paused.
constexpr auto patience_for_weak_leases = 5s;
// The same for a client that is starting its GPU's driver.
constexpr auto patience_for_drivers = 30s;

bool is_any_short(const Demands& demands) {
  return std::ranges::any_of(demands | std::views::values, &Demand::is_short);
}

/// By when a copy is done, unless its process is paused or its source is a slow disk.
std::int64_t due_time(Turns::Time now, std::uint64_t bytes) {
  return (now + 10s + std::chrono::seconds(bytes >> 30)).time_since_epoch().count();
}

std::optional<Turns::Duration> timeout_of(const protocol::Reserve& request) {
  constexpr std::uint64_t century = 3'155'760'000'000;
  if (request.timeout_milliseconds.value_or(century) >= century) return std::nullopt;
  return std::chrono::milliseconds(*request.timeout_milliseconds);
}

}  // namespace

Evictor::Decision Evictor::decide(const protocol::Reserve& request, const os::SharedFd& witness,
                                  const Id& process, Turns::Time now) {
  context_.reservations.end(request.id);
  Asking asking{
      request, witness,
      turns_.enter(request.id, protocol::lease_number_of(process), timeout_of(request), now),
      request.regions};
  if (request.purpose == Purpose::wake) asking.turn.name = request.name;
  try {
    Decision decision = request.purpose == Purpose::wake ? wake(asking) : find_room(asking);
    if (request.purpose == Purpose::wake) decision.regions = asking.regions;
    if (decision.step == Step::again && !request.free) keep_while_it_measures(asking);
    if (decision.step != Step::again) turns_.note_progress(asking.turn);
    if (decision.step == Step::granted || decision.step == Step::open) turns_.leave(request.id);
    return decision;
  } catch (const Error&) {
    turns_.leave(request.id);
    throw;
  }
}

// A new process starts the driver to measure its GPU, and is silent for seconds. Others may pass it
// meanwhile, but must not remove its entry. A reservation of no bytes ends at once if it gives up.
void Evictor::keep_while_it_measures(const Asking& asking) {
  if (asking.turn.name.empty()) return;
  const Turns::Time due = asking.turn.seen + patience_for_drivers;
  context_.reservations.add(asking.request.id, {}, asking.witness,
                            CopyRecord{due.time_since_epoch().count()});
}

Evictor::Decision Evictor::wake(Asking& asking) {
  const std::string& name = asking.request.name;
  Turns::Turn& turn = asking.turn;
  const TierRecord* tier = tiers_.find(name);
  if (tier == nullptr || !tier->evictable) return {Step::open, {}, name};
  const VersionTable::VersionState& copy = tiers_.copy_of(name);
  if (!tier->evicted_from) {
    // Those who came while it was evicted share its stay, or it would be copied for each of them.
    const bool yields = !turn.found_evicted && turns_.must_yield_on(turn, copy.device()) &&
                        !holds_any(turn.process, copy.device());
    if (yields) turn.name.clear();
    return yields ? Decision{} : Decision{Step::open, {}, name};
  }
  turn.found_evicted = true;
  asking.regions = copy.layout;
  asking.regions.back() = convert<Region>(*tier->evicted_from);
  for (std::size_t i = 0; i < asking.regions.size(); ++i)
    asking.regions[i].id = ManifestSummary{.id = asking.request.id}.own_region_id(i);
  if (copies(turn.seen, {}).waking.contains(name)) {
    turn.progress = turn.seen;
    return {};
  }
  if (copy.writable && copy.is_held()) {
    if (!turn.is_over()) return {};
    fail<Conflict>("it is writable, and its copy on the host is in use. {}",
                   tiers_.describe_occupants(the_host));
  }
  Decision decision = find_room(asking);
  if (decision.step == Step::granted) decision.carried = name;
  return decision;
}

Demands Evictor::demands_of(const Asking& asking) const {
  Demands demands = context_.account.demands_of({asking.regions, asking.request.overhead_bytes});
  if (!asking.request.free) return demands;
  for (const protocol::FreeMemory& free : *asking.request.free) {
    const auto found = demands.find({free.kind, free.device_uuid});
    if (found == demands.end()) continue;
    const auto bytes = static_cast<std::int64_t>(std::min(free.bytes, max_memory_bytes));
    if (bytes < found->second.room_bytes)
      found->second = {found->second.wanted_bytes, bytes, 0, true};
  }
  return demands;
}

Evictor::Decision Evictor::find_room(Asking& asking) {
  const Purpose purpose = asking.request.purpose;
  Turns::Turn& turn = asking.turn;
  Demands demands = demands_of(asking);
  const bool is_short = is_any_short(demands);
  if (!is_short && purpose == Purpose::lasting) return grant(asking);
  for (const auto& [device, demand] : demands) {
    if (demand.wanted_bytes != 0) turn.wants[device] = demand.wanted_bytes;
  }
  if (!asking.request.free && (is_short || purpose == Purpose::wake)) return {};
  // A process that waited while it held an entry might keep the earlier request waiting.
  const auto holds_there = [&](const auto& want) { return holds_any(turn.process, want.first); };
  const bool yields = purpose != Purpose::spare && turns_.must_yield(turn) &&
                      std::ranges::none_of(turn.wants, holds_there);
  if (!is_short) return yields ? Decision{} : grant(asking);

  const bool host_is_short = demands.at(the_host).is_short();
  const bool trusts_weak_leases = turn.idle() < patience_for_weak_leases;
  if (trusts_weak_leases)
    demands.at(the_host).room_bytes += static_cast<std::int64_t>(versions_.leaving_bytes());
  const std::vector<Resident> residents = tiers_.residents();
  const auto plan_without = [&](const MayTake& is_unclaimed) {
    return plan_eviction(demands, residents, [&](const Resident& it, WhichCopy which) {
      return is_unclaimed(it, which) && (trusts_weak_leases || !is_leased(it, which));
    });
  };
  // What a later request waits for goes last, but it does go, or the two could wait for each other.
  auto plan = plan_without(unclaimed(asking.request.name, turn.seen, Turns::last_place));
  if (!plan) plan = plan_without(unclaimed(asking));
  if (!plan) wait_or_refuse(asking, demands, residents);
  if (!plan || yields) return {};
  for (const Resident* victim : plan->to_host) {
    if (!victim->has_spare) return ask_for_copy(asking, *plan, *victim);
  }
  Tiers::Aftermath after;
  tiers_.carry_out(*plan, after);
  const bool is_still_leaving =
      (host_is_short && trusts_weak_leases && versions_.leaving_bytes() != 0) ||
      is_any_short(context_.account.demands_of({asking.regions, asking.request.overhead_bytes}));
  if (is_still_leaving) return {.after = std::move(after)};
  return grant(asking, std::move(after));
}

Evictor::Decision Evictor::grant(Asking& asking, Tiers::Aftermath after) {
  const protocol::Reserve& request = asking.request;
  std::optional<CopyRecord> copy;
  if (request.purpose != Purpose::lasting) {
    std::uint64_t bytes = 0;
    for (const Region& region : asking.regions) bytes += std::min(region.bytes, max_memory_bytes);
    copy = {due_time(asking.turn.seen, std::min(bytes, max_memory_bytes)),
            request.purpose == Purpose::wake ? request.name : ""};
  }
  if (request.purpose != Purpose::framework)
    context_.reservations.add(request.id, {asking.regions}, asking.witness, std::move(copy));
  return {.step = Step::granted, .after = std::move(after)};
}

Evictor::Decision Evictor::ask_for_copy(Asking& asking, const EvictionPlan& plan,
                                        const Resident& victim) {
  CopyRecord copy{due_time(asking.turn.seen, victim.bytes)};
  if (asking.request.purpose == Purpose::wake) copy.wakes = asking.request.name;
  copy.kept = asking.request.name;
  for (const Resident* it : plan.to_host) copy.victims.push_back(it->name);
  context_.reservations.add(asking.request.id, {}, asking.witness, std::move(copy));
  asking.turn.wants.clear();
  return {Step::copy, {}, victim.name};
}

Tiers::Aftermath Evictor::give_way(const Footprint& wanted, const std::string& kept_name,
                                   Turns::Time now) {
  Tiers::Aftermath after;
  const Demands demands = context_.account.demands_of(wanted);
  if (!is_any_short(demands)) return after;
  const std::vector<Resident> residents = tiers_.residents();
  const MayTake is_unclaimed = unclaimed(kept_name, now, Turns::last_place);
  const auto goes_at_once = [&](const Resident& it, WhichCopy which) {
    return (it.has_spare || it.device == the_host) && is_unclaimed(it, which) &&
           !is_leased(it, which);
  };
  if (const auto plan = plan_eviction(demands, residents, goes_at_once))
    tiers_.carry_out(*plan, after);
  return after;
}

bool Evictor::must_ask(const std::string& name, Turns::Time now) const {
  const TierRecord* tier = tiers_.find(name);
  return tier != nullptr && tier->evictable &&
         (tier->evicted_from || turns_.is_contested(tiers_.copy_of(name).device(), now));
}

bool Evictor::is_leased(const Resident& resident, WhichCopy which) const {
  return os::is_leased(*tiers_.copy_of(resident.name, which).manifest);
}

bool Evictor::holds_any(std::uint64_t process, const DeviceKey& device) const {
  return std::ranges::any_of(catalog_.tiered(), [&](const std::string& name) {
    const VersionTable::VersionState& copy = tiers_.copy_of(name);
    return tiers_.find(name)->evictable && copy.device() == device && copy.is_held(process);
  });
}

}  // namespace tensorshm::daemon
