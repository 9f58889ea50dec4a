// The evictor's answer when there is no room now: what may yet give way, and whether to wait for
// it.

#include "core/limits.hpp"
#include "core/text.hpp"
#include "daemon/entries/evictor.hpp"

namespace tensorshm::daemon {
namespace {

Demands with_more_room(Demands demands, const std::map<DeviceKey, std::int64_t>& bytes) {
  for (const auto& [device, more] : bytes) {
    if (demands.contains(device)) demands.at(device).room_bytes += more;
  }
  return demands;
}

std::int64_t counted(std::uint64_t bytes) {
  return static_cast<std::int64_t>(std::min(bytes, max_memory_bytes));
}

}  // namespace

Evictor::Copies Evictor::copies(std::optional<Turns::Time> now, std::span<const Region> own) const {
  Copies all;
  for (const auto& [id, kept] : context_.reservations.all()) {
    const ReservationRecord& reservation = kept.record;
    const std::optional<CopyRecord>& copy = reservation.copy;
    if (now && (!copy || copy->due < now->time_since_epoch().count())) continue;
    if (copy) {
      all.requests.insert(id);
      all.victims.insert(copy->victims.begin(), copy->victims.end());
      all.waking.insert(copy->wakes);
      all.kept.insert(copy->kept);
    }
    for (const RegionRecord& region : reservation.regions) {
      if (std::ranges::count(own, region.id, &Region::id) != 0) continue;
      std::int64_t& bytes = all.bytes[{region.kind, region.device_uuid}];
      bytes = counted(bytes + counted(region.bytes));
    }
  }
  return all;
}

MayTake Evictor::unclaimed(const std::string& kept_name, Turns::Time now,
                           std::uint64_t up_to_place) const {
  Copies running = copies(now, {});
  std::set<std::string> names = turns_.awaited_names(now, up_to_place, running.requests);
  names.merge(running.victims);
  running.kept.insert(kept_name);
  return [this, names = std::move(names), kept = std::move(running.kept)](const Resident& it,
                                                                          WhichCopy which) {
    // Whoever has a claim on a name is about to replace it, or to open what they have just made.
    const bool must_stay =
        it.device == the_host && (kept.contains(it.name) || catalog_.claimant(it.name));
    return !must_stay && !names.contains(it.name) && !tiers_.copy_of(it.name, which).is_held();
  };
}

MayTake Evictor::unclaimed(const Asking& asking) const {
  const bool is_for_spare = asking.request.purpose == protocol::Reserve::Purpose::spare;
  return unclaimed(asking.request.name, asking.turn.seen, is_for_spare ? 0 : asking.turn.place);
}

bool Evictor::fits_once_let_go(const Asking& asking, Demands demands,
                               std::span<const Resident> residents,
                               const std::set<std::uint64_t>& stuck) const {
  const auto is_stuck = [&](const VersionTable::VersionState& version) {
    return std::ranges::any_of(stuck, [&](auto process) { return version.is_held(process); });
  };
  // An entry that is not evictable waits only for those that are. Nobody knows whose a draft is.
  const bool waits_for_all = asking.request.purpose != protocol::Reserve::Purpose::lasting;
  // At the start of time no copy is overdue, so that counts them all, and no other reservation.
  const auto due_by = waits_for_all && stuck.empty() ? std::nullopt : std::optional(Turns::Time());
  demands = with_more_room(std::move(demands), copies(due_by, asking.regions).bytes);
  for (const VersionKey& key : versions_.retired()) {
    if (!waits_for_all || is_stuck(versions_.at(key))) continue;
    for (auto& [device, demand] : demands) {
      demand.room_bytes = std::min(demand.room_bytes + counted(versions_.at(key).bytes_on(device)),
                                   counted(max_memory_bytes));
    }
  }
  const auto is_let_go = [&](const Resident& it, WhichCopy which) {
    const bool must_stay =
        it.name == asking.request.name || (!stuck.empty() && catalog_.claimant(it.name));
    return !(must_stay && it.device == the_host) && !is_stuck(tiers_.copy_of(it.name, which));
  };
  return plan_eviction(demands, residents, is_let_go).has_value();
}

void Evictor::wait_or_refuse(Asking& asking, const Demands& demands,
                             std::span<const Resident> residents) {
  Turns::Turn& turn = asking.turn;
  const Copies running = copies(turn.seen, asking.regions);
  const MayTake is_unclaimed = unclaimed(asking);
  const auto after_copies = [&](const Resident& it, WhichCopy which) {
    return is_unclaimed(it, which) ||
           (which == WhichCopy::current && running.victims.contains(it.name));
  };
  if ((!running.victims.empty() || !running.bytes.empty()) &&
      plan_eviction(with_more_room(demands, running.bytes), residents, after_copies)) {
    return turns_.note_progress(turn);
  }
  if (turn.is_over() || !fits_once_let_go(asking, demands, residents, {}))
    refuse(asking, demands, residents);
  if (turn.timeout ||
      fits_once_let_go(asking, demands, residents, turns_.endless_waiters(turn.seen))) {
    return turn.deadlocked_since.reset();
  }
  if (!turn.deadlocked_since) turn.deadlocked_since = turn.seen;
  if (turn.seen - *turn.deadlocked_since < Turns::least_patience) return;
  refuse(asking, demands, residents,
         " It could wait for ever, as those who have the memory may be waiting for room "
         "themselves; let go of one entry before opening the next, or pass a time-out.");
}

void Evictor::refuse(const Asking& asking, const Demands& demands,
                     std::span<const Resident> residents, std::string_view remark) {
  Demands with_endless_host = demands;
  with_endless_host.at(the_host).room_bytes = 2 * max_memory_bytes;
  const bool is_for_host =
      plan_eviction(with_endless_host, residents, unclaimed(asking)).has_value();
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
  message += fmt::format(". {}.", tiers_.describe_occupants(device));
  if (const std::int64_t bytes = copies(std::nullopt, asking.regions).bytes[device]; bytes != 0) {
    message += fmt::format(" Drafts, copies in progress, groups and past senders have {}.",
                           format_bytes(bytes));
  }
  message += remark;
  if (names_gpu && is_for_host) {
    message += fmt::format(" The host has no room for what could be evicted. {}.",
                           tiers_.describe_occupants(the_host));
  }
  throw OutOfMemory(message);
}

}  // namespace tensorshm::daemon
