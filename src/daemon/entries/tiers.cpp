#include "daemon/entries/tiers.hpp"

#include "core/text.hpp"
#include "os/log.hpp"

namespace tensorshm::daemon {
namespace {

using protocol::Placing;

std::string describe_holders(const std::vector<protocol::HolderRecord>& holders) {
  constexpr std::size_t most_shown = 4;
  std::vector<std::string> parts;
  for (const auto& [pid, command] : std::span(holders).first(std::min(holders.size(), most_shown)))
    parts.push_back(fmt::format("{} ({})", pid, command));
  if (holders.size() > most_shown)
    parts.push_back(fmt::format("{} more", holders.size() - most_shown));
  return holders.empty() ? "its name alone" : fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

Tiers::Tiers(ReplicatedState& state, Catalog& catalog, VersionTable& versions)
    : state_(state), catalog_(catalog), versions_(versions) {
  state.for_each<EvictionsRecord>([this](const auto& /*name*/, auto saved, const auto& /*fds*/) {
    counts_[{saved.kind, saved.device_uuid}] = saved;
  });
}

Catalog::Arrival Tiers::arrival_of(const protocol::Place& request,
                                   const VersionTable::VersionState& copy) const {
  const protocol::Publish& publish = request.publish;
  if (!publish.moved_from)
    return {request.placing == Placing::evictable ? request.placing : Placing::plain};
  catalog_.check_conditions(publish);
  const VersionTable::VersionState& before = copy_of(publish.name);
  // A spare comes back region by region, so it must have the regions of the copy that it is for.
  const bool is_alike = before.layout.size() == copy.layout.size() && copy.layout.size() <= 2;
  if (request.placing == Placing::spare) {
    if (!find(publish.name)->evictable || !before.is_on_gpu() || copy.is_on_gpu() || !is_alike)
      fail<InvalidArgument>("that is no spare of {}", quote(publish.name));
    if (!before.writable) return {Placing::spare};
    if (before.is_held() || !publish.if_opens)
      fail<Conflict>("{} was opened while it was being moved", quote(publish.name));
    return {Placing::plain, false, convert<RegionRecord>(before.layout.back())};
  }
  const bool keeps = request.placing == Placing::keeps_spare && copy.is_on_gpu() && is_alike &&
                     !before.writable && before.is_own;
  return keeps ? Catalog::Arrival{Placing::keeps_spare, !before.is_on_gpu()} : Catalog::Arrival{};
}

Catalog::Outcome Tiers::place(const protocol::Place& request, VersionTable::VersionState copy) {
  const std::string& name = request.publish.name;
  const Catalog::Arrival arrival = arrival_of(request, copy);
  // Making way for others is no use of an entry.
  std::optional<std::chrono::system_clock::time_point> last_used;
  if (arrival.placing == Placing::spare || arrival.evicted_from)
    last_used = copy_of(name).last_used;
  const Catalog::Outcome outcome = catalog_.apply(request.publish, arrival);
  const VersionKey key = VersionKey::of(name, outcome.result);
  versions_.add(key, std::move(copy));
  versions_.note_use(key, last_used);
  if (const auto& left = arrival.evicted_from)
    count({left->kind, left->device_uuid}, &EvictionsRecord::entries);
  return outcome;
}

bool Tiers::park(const std::string& name, Aftermath& after) {
  const TierRecord* tier = find(name);
  if (tier == nullptr || (!tier->spare && !tier->evicted_from)) return false;
  tier->spare ? use_spare(name, std::nullopt, after) : catalog_.settle(name);
  return true;
}

void Tiers::use_spare(const std::string& name, const std::optional<RegionRecord>& evicted_from,
                      Aftermath& after) {
  const VersionKey spare = key_of(name, WhichCopy::spare);
  const auto last_used = copy_of(name).last_used;
  const Catalog::Outcome outcome = catalog_.use_spare(name, evicted_from);
  versions_.rename(spare, key_of(name));
  versions_.note_use(key_of(name), last_used);
  after.retired.add(versions_.retire(outcome.all_retired()));
  after.changed_names.push_back(name);
}

void Tiers::carry_out(const EvictionPlan& plan, Aftermath& after) {
  const auto check_victim = [this](const Resident& it) {
    invariant(find(it.name)->evictable, "only an evictable entry is evicted");
    os::log([&] { return fmt::format("evicts {} from {}", quote(it.name), name_of(it.device)); });
    count(it.device, &EvictionsRecord::entries);
  };
  for (const Resident* it : plan.to_host) {
    check_victim(*it);
    use_spare(it->name, convert<RegionRecord>(copy_of(it->name).layout.back()), after);
  }
  for (const Resident* it : plan.dropped_spares) {
    after.retired.add(versions_.retire(catalog_.drop_spare(it->name)));
    count(the_host, &EvictionsRecord::spares);
  }
  for (const Resident* it : plan.removed) {
    check_victim(*it);
    after.retired.add(versions_.retire(catalog_.erase(it->name).all_retired()));
    after.changed_names.push_back(it->name);
  }
}

void Tiers::count(const DeviceKey& device, std::uint64_t EvictionsRecord::* what) {
  EvictionsRecord& counts =
      counts_.try_emplace(device, EvictionsRecord{device.first, device.second}).first->second;
  ++(counts.*what);
  state_.put(fmt::format("{}{}", scope_of(device.second), static_cast<int>(device.first)), counts);
}

std::vector<Resident> Tiers::residents() {
  std::multimap<std::chrono::system_clock::time_point, Resident> by_use;
  for (const std::string& name : catalog_.tiered()) {
    const TierRecord& tier = *find(name);
    const VersionTable::VersionState& copy = copy_of(name);
    const DeviceKey device = copy.device();
    std::uint64_t spare_bytes = 0;
    if (tier.spare) {
      spare_bytes = copy_of(name, WhichCopy::spare).bytes_on(the_host);
    } else if (copy.is_on_gpu()) {
      spare_bytes = versions_.host_copy_bytes(key_of(name));
    }
    by_use.emplace(
        copy.last_used,
        Resident{name, tier.evictable, device, static_cast<std::int64_t>(copy.bytes_on(device)),
                 tier.spare.has_value(), static_cast<std::int64_t>(spare_bytes),
                 static_cast<std::int64_t>(copy.manifest_bytes)});
  }
  std::vector<Resident> sorted;
  for (auto& [time, resident] : by_use) sorted.push_back(std::move(resident));
  return sorted;
}

VersionKey Tiers::key_of(const std::string& name, WhichCopy which) const {
  return which == WhichCopy::spare ? catalog_.spare_of(name).value()
                                   : VersionKey::of(name, catalog_.current(name));
}

const TierRecord* Tiers::find(const std::string& name) const {
  const auto found = catalog_.entries().find(name);
  return found != catalog_.entries().end() ? &found->second.tier : nullptr;
}

protocol::Tier Tiers::describe(const protocol::Listed& listed) const {
  const auto last_used = versions_.at({listed.name, listed.version, listed.moves}).last_used;
  protocol::Tier described{std::chrono::nanoseconds(last_used.time_since_epoch()).count()};
  if (!listed.current) return described;
  const TierRecord& tier = *find(listed.name);
  described.evictable = tier.evictable;
  described.evictions = tier.evictions;
  if (tier.evicted_from) described.evicted_from = convert<Region>(*tier.evicted_from);
  if (tier.spare) described.spare = copy_of(listed.name, WhichCopy::spare).layout;
  return described;
}

void Tiers::complete(protocol::Usage::Reply& usage) {
  const auto row_of = [&](const DeviceKey& device) -> protocol::DeviceUsage& {
    const auto found = std::ranges::find(
        usage.devices, device, [](const auto& it) { return DeviceKey{it.kind, it.device_uuid}; });
    if (found != usage.devices.end()) return *found;
    return usage.devices.emplace_back(
        protocol::DeviceUsage{device.first, device.second, 0, usage.limit_of_each_gpu});
  };
  for (const Resident& it : residents()) {
    if (it.evictable && !copy_of(it.name).is_held()) row_of(it.device).evictable_bytes += it.bytes;
    if (it.has_spare && !copy_of(it.name, WhichCopy::spare).is_held())
      row_of(the_host).evictable_bytes += it.spare_bytes;
  }
  for (const auto& [device, counts] : counts_) {
    row_of(device).evictions = counts.entries;
    row_of(device).dropped_spares = counts.spares;
  }
}

std::string Tiers::describe_occupants(const DeviceKey& device) {
  constexpr std::size_t most_shown = 8;
  std::multimap<std::uint64_t, const VersionKey*, std::greater<>> largest;
  for (const auto& [key, version] : versions_.all()) {
    if (const std::uint64_t bytes = version.bytes_on(device)) largest.emplace(bytes, &key);
    if (largest.size() > most_shown) largest.erase(std::prev(largest.end()));
  }
  if (largest.empty()) return "No entry is on " + name_of(device);
  std::vector<std::string> parts;
  for (const auto& [bytes, key] : largest) {
    const char* what = versions_.at(*key).retired   ? "an old copy of "
                       : key_of(key->name) != *key  ? "the spare of "
                       : find(key->name)->evictable ? "the evictable "
                                                    : "";
    parts.push_back(fmt::format("{}{} ({}), held by {}", what, quote(key->name),
                                format_bytes(bytes), describe_holders(versions_.holders(*key))));
  }
  return fmt::format("The largest entries on {} are {}", name_of(device), fmt::join(parts, "; "));
}

}  // namespace tensorshm::daemon
