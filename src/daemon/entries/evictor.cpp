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

bool is_any_short(const Demands& demands) {
  return std::ranges::any_of(demands | std::views::values, &Demand::is_short);
}

Demands with_more_room(Demands demands, const std::map<DeviceKey, std::int64_t>& bytes) {
  for (const auto& [device, more] : bytes) {
    if (demands.contains(device)) demands.at(device).room_bytes += more;
  }
  return demands;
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
  asking.turn.name = request.name;
  try {
    Decision decision = request.purpose == Purpose::wake ? wake(asking) : find_room(asking);
    if (request.purpose == Purpose::wake) decision.regions = asking.regions;
    if (decision.step != Step::again) turns_.note_progress(asking.turn);
    if (decision.step == Step::granted || decision.step == Step::open) turns_.leave(request.id);
    return decision;
  } catch (const Error&) {
    turns_.leave(request.id);
    throw;
  }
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
  if (copies(turn.seen).waking.contains(name)) {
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
    if (bytes < found->second.room_bytes) found->second = {found->second.wanted_bytes, bytes, true};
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
  const MayTake is_unclaimed = unclaimed(turn.seen);
  const auto plan = plan_eviction(demands, residents, [&](const Resident& it, WhichCopy which) {
    return is_unclaimed(it, which) &&
           (trusts_weak_leases || !os::is_leased(*tiers_.copy_of(it.name, which).manifest));
  });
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
  for (const Resident* it : plan.to_host) copy.victims.push_back(it->name);
  context_.reservations.add(asking.request.id, {}, asking.witness, std::move(copy));
  asking.turn.wants.clear();
  return {Step::copy, {}, victim.name};
}

void Evictor::wait_or_refuse(Asking& asking, const Demands& demands,
                             std::span<const Resident> residents) {
  Turns::Turn& turn = asking.turn;
  const Copies running = copies(turn.seen);
  const MayTake is_unclaimed = unclaimed(turn.seen);
  const auto after_copies = [&](const Resident& it, WhichCopy which) {
    return is_unclaimed(it, which) ||
           (which == WhichCopy::current && running.victims.contains(it.name));
  };
  if ((!running.victims.empty() || !running.bytes.empty()) &&
      plan_eviction(with_more_room(demands, running.bytes), residents, after_copies)) {
    return turns_.note_progress(turn);
  }
  const Demands at_best = with_more_room(demands, copies(std::nullopt).bytes);
  const auto is_met_if_kept_by = [&](const std::set<std::uint64_t>& processes) {
    const auto is_let_go = [&](const Resident& it, WhichCopy which) {
      const auto holds = [&](auto number) {
        return tiers_.copy_of(it.name, which).is_held(number);
      };
      return it.name != turn.name && std::ranges::none_of(processes, holds);
    };
    return plan_eviction(at_best, residents, is_let_go).has_value();
  };
  if (turn.is_over() || !is_met_if_kept_by({})) refuse(asking, demands, residents);
  if (turn.timeout || is_met_if_kept_by(turns_.endless_waiters(turn.seen))) {
    return turn.deadlocked_since.reset();
  }
  if (!turn.deadlocked_since) turn.deadlocked_since = turn.seen;
  if (turn.seen - *turn.deadlocked_since < Turns::least_patience) return;
  refuse(asking, demands, residents,
         " It would wait for ever, because those who hold the memory are waiting for room "
         "themselves; let go of one entry before opening the next, or pass a time-out.");
}

void Evictor::refuse(const Asking& asking, const Demands& demands,
                     std::span<const Resident> residents, std::string_view remark) {
  Demands with_endless_host = demands;
  with_endless_host.at(the_host).room_bytes = 2 * max_memory_bytes;
  const bool is_for_host =
      plan_eviction(with_endless_host, residents, unclaimed(asking.turn.seen)).has_value();
  const auto gpu = std::ranges::find_if(
      demands, [](const auto& it) { return it.first != the_host && it.second.is_short(); });
  const bool names_gpu = gpu != demands.end() && !(is_for_host && demands.at(the_host).is_short());
  const auto& [device, demand] = names_gpu ? *gpu : *demands.find(the_host);
  std::string message =
      demand.is_device_full
          ? fmt::format("evicting cannot make room for {} on {}, which has {} free",
                        format_bytes(demand.wanted_bytes), name_of(device),
                        format_bytes(demand.room_bytes))
          : context_.account.describe_shortage(device, demand.wanted_bytes);
  message += fmt::format(". {}.{}", tiers_.describe_occupants(device), remark);
  if (names_gpu && is_for_host) {
    message += fmt::format(" The host has no room for what could be evicted. {}.",
                           tiers_.describe_occupants(the_host));
  }
  throw OutOfMemory(message);
}

Tiers::Aftermath Evictor::give_way(const Footprint& wanted, const std::string& kept_name,
                                   Turns::Time now) {
  Tiers::Aftermath after;
  const Demands demands = context_.account.demands_of(wanted);
  if (!is_any_short(demands)) return after;
  const std::vector<Resident> residents = tiers_.residents();
  const MayTake is_unclaimed = unclaimed(now);
  const auto goes_at_once = [&](const Resident& it, WhichCopy which) {
    return it.name != kept_name && (it.has_spare || it.device == the_host) &&
           is_unclaimed(it, which) && !os::is_leased(*tiers_.copy_of(it.name, which).manifest);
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

Evictor::Copies Evictor::copies(std::optional<Turns::Time> now) const {
  Copies all;
  for (const auto& [id, reservation] : context_.reservations.copies()) {
    const CopyRecord& copy = reservation.copy.value();
    if (now && copy.due < now->time_since_epoch().count()) continue;
    all.victims.insert(copy.victims.begin(), copy.victims.end());
    all.waking.insert(copy.wakes);
    for (const RegionRecord& region : reservation.regions) {
      all.bytes[{region.kind, region.device_uuid}] +=
          static_cast<std::int64_t>(std::min(region.bytes, max_memory_bytes));
    }
  }
  return all;
}

MayTake Evictor::unclaimed(Turns::Time now) const {
  Copies running = copies(now);
  std::set<std::string> names = turns_.awaited_names(now);
  names.merge(running.victims);
  names.merge(running.waking);
  return [this, names = std::move(names)](const Resident& it, WhichCopy which) {
    return !names.contains(it.name) && !tiers_.copy_of(it.name, which).is_held();
  };
}

bool Evictor::holds_any(std::uint64_t process, const DeviceKey& device) const {
  return std::ranges::any_of(tiers_.residents(), [&](const Resident& it) {
    return it.evictable && it.device == device && tiers_.copy_of(it.name).is_held(process);
  });
}

}  // namespace tensorshm::daemon
