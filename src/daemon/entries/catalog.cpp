#include "daemon/entries/catalog.hpp"

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "protocol/if_version.hpp"

namespace tensorshm::daemon {
namespace {

// A client retries at once, so recent requests can come again, and the last few of a client that
// was paused. So many of each kind are remembered.
constexpr std::size_t remembered_results = 4096;
constexpr std::size_t remembered_for_a_quiet_client = 8;

std::string result_name(std::uint64_t number) { return fmt::format("{:016x}", number); }

std::uint64_t next_moves(const Catalog::Entry& entry) {
  return std::max(entry.current.moves, entry.tier.spares_moves) + 1;
}

void give_name_to(Catalog::Entry& entry, const Id& copy,
                  const std::optional<RegionRecord>& evicted_from) {
  entry.current.moves = next_moves(entry);
  entry.current.id = copy;
  entry.tier.spares_moves = 0;
  entry.tier.evicted_from = evicted_from;
  entry.tier.evictions += evicted_from ? 1 : 0;
}

}  // namespace

std::vector<VersionKey> Catalog::Outcome::all_retired() const {
  std::vector<VersionKey> keys;
  for (const auto& key : {retired, dropped_spare}) {
    if (key) keys.push_back(*key);
  }
  return keys;
}

Catalog::Catalog(ReplicatedState& state)
    : state_(state),
      last_versions_(state, [this](const std::string& name) { return entries_.contains(name); }) {
  state.for_each<EntryRecord>([this](const auto& name, const auto& saved, const auto& /*fds*/) {
    entries_[name] = {convert<protocol::Current>(saved.current), saved.nbytes, saved.owner,
                      saved.tier};
    if (saved.tier.evictable || saved.tier.spare) tiered_.insert(name);
  });
  last_versions_.restore();
  state.for_each<ClaimRecord>(
      [this](const auto& name, auto saved, const auto& /*fds*/) { claims_[name] = saved.owner; });
  state.for_each<ResultRecord>(
      [this](const auto& /*name*/, const auto& saved, const auto& /*fds*/) {
        add_result(saved.number, {saved.client, saved.request_number},
                   convert<protocol::Current>(saved.result));
        results_so_far_ = saved.number + 1;
      });
}

Catalog::Outcome Catalog::apply(const protocol::Publish& publish, const Arrival& arrival) {
  if (const auto done = results_.find(publish.request); done != results_.end())
    return {done->second};
  check_conditions(publish);
  const Outcome outcome =
      publish.moved_from ? add_copy(publish, arrival)
                         : add_version(publish, arrival.placing == protocol::Placing::evictable);
  invariant(
      outcome.result.version == last_versions_.of(publish.name) + (publish.moved_from ? 0 : 1),
      "a name's versions go up by one, and a move keeps the latest");
  save(publish.name);
  last_versions_.note_version(publish.name, outcome.result.version);
  remember(publish.request, outcome.result);
  return outcome;
}

void Catalog::check_conditions(const protocol::Publish& publish) const {
  check_name(publish.name);
  check_version(publish.name, publish.if_version);
  const protocol::Current now = current(publish.name);
  if (publish.moved_from && (now.version == 0 || now.id != publish.moved_from))
    fail<Conflict>("{} was replaced or removed while it was being moved", quote(publish.name));
}

Catalog::Outcome Catalog::add_version(const protocol::Publish& publish, bool evictable) {
  const protocol::Current before = current(publish.name);
  const std::uint64_t version = before.latest + 1;
  Outcome outcome{{version, publish.id, version, protocol::NameKind::entry},
                  std::nullopt,
                  spare_of(publish.name)};
  if (before.version != 0) outcome.retired = VersionKey::of(publish.name, before);
  entries_[publish.name] = {outcome.result, publish.nbytes, publish.owner, {evictable}};
  return outcome;
}

Catalog::Outcome Catalog::add_copy(const protocol::Publish& publish, const Arrival& arrival) {
  const std::string& name = publish.name;
  const protocol::Current before = current(name);
  const bool is_spare = arrival.placing == protocol::Placing::spare;
  if (is_spare && spare_of(name)) fail<Conflict>("{} has a spare already", quote(name));
  Entry& entry = entries_.at(name);
  if (is_spare) {
    protocol::Current spare = before;
    spare.id = publish.id;
    spare.moves = entry.tier.spares_moves = next_moves(entry);
    entry.tier.spare = convert<CurrentRecord>(spare);
    return {spare};
  }
  give_name_to(entry, publish.id, arrival.evicted_from);
  entry.nbytes = publish.nbytes;
  Outcome outcome{entry.current, VersionKey::of(name, before)};
  if (arrival.placing != protocol::Placing::keeps_spare) {
    outcome.dropped_spare = spare_of(name);
    entry.tier.spare.reset();
  } else if (arrival.leaves_host) {
    invariant(!entry.tier.spare, "an entry on the host has no spare");
    entry.tier.spare = convert<CurrentRecord>(before);
    outcome.retired.reset();
  }
  return outcome;
}

Catalog::Outcome Catalog::use_spare(const std::string& name,
                                    const std::optional<RegionRecord>& evicted_from) {
  Entry& entry = entries_.at(name);
  invariant(entry.tier.spare.has_value(), "only a spare can take an entry's place");
  const VersionKey retired = VersionKey::of(name, entry.current);
  give_name_to(entry, std::exchange(entry.tier.spare, {})->id, evicted_from);
  save(name);
  return {entry.current, retired};
}

void Catalog::settle(const std::string& name) {
  entries_.at(name).tier.evicted_from.reset();
  save(name);
}

VersionKey Catalog::drop_spare(const std::string& name) {
  const std::optional<VersionKey> key = spare_of(name);
  invariant(key.has_value(), "a spare is dropped once");
  entries_.at(name).tier.spare.reset();
  save(name);
  return *key;
}

std::optional<VersionKey> Catalog::spare_of(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end() || !found->second.tier.spare) return std::nullopt;
  return VersionKey::of(name, convert<protocol::Current>(*found->second.tier.spare));
}

void Catalog::save(const std::string& name) {
  const auto& [current, nbytes, owner, tier] = entries_.at(name);
  state_.put(name, EntryRecord{convert<CurrentRecord>(current), nbytes, owner, tier});
  if (tier.evictable || tier.spare) {
    tiered_.insert(name);
  } else {
    tiered_.erase(name);
  }
}

Catalog::Outcome Catalog::apply(const protocol::Remove& remove) {
  if (const auto done = results_.find(remove.request); done != results_.end())
    return {done->second};
  check_version(remove.name, remove.if_version);
  const protocol::Current removed = current(remove.name);
  if (removed.version == 0) fail<NotFound>("there is no entry {} to remove", quote(remove.name));
  remember(remove.request, removed);
  return erase(remove.name);
}

void Catalog::note_removal(const protocol::RequestId& request, protocol::NameKind kind) {
  remember(request, {.kind = kind});
}

protocol::Verdict Catalog::apply(const protocol::Claim& claim) {
  using protocol::Verdict;
  check_name(claim.name);
  if (current(claim.name).version != claim.seen_version) return Verdict::changed;
  const auto [holder, is_new] = claims_.try_emplace(claim.name, claim.owner);
  if (is_new) state_.put(claim.name, ClaimRecord{claim.owner});
  return holder->second == claim.owner ? Verdict::granted : Verdict::taken;
}

std::optional<Id> Catalog::claimant(const std::string& name) const {
  const auto found = claims_.find(name);
  return found != claims_.end() ? std::optional(found->second) : std::nullopt;
}

Catalog::Ending Catalog::end_owner(const Id& owner) {
  Ending ending;
  for (const auto& [name, entry] : entries_) {
    if (entry.owner == owner) ending.retired.push_back(VersionKey::of(name, entry.current));
  }
  for (const auto& [name, holder] : claims_) {
    if (holder == owner) ending.unclaimed.push_back(name);
  }
  for (const VersionKey& key : ending.retired) {
    if (const auto spare = erase(key.name).dropped_spare) ending.dropped_spares.push_back(*spare);
  }
  for (const std::string& name : ending.unclaimed) {
    claims_.erase(name);
    state_.erase<ClaimRecord>(name);
  }
  return ending;
}

std::vector<VersionKey> Catalog::resolve(const std::vector<protocol::Source>& sources) const {
  std::vector<VersionKey> keys;
  for (const auto& [name, id] : sources) {
    const protocol::Current found = current(name);
    if (found.version == 0 || found.id != id) {
      fail<Conflict>("{} was replaced or removed while a slice of it was being published",
                     quote(name));
    }
    keys.push_back(VersionKey::of(name, found));
  }
  return keys;
}

protocol::Current Catalog::current(const std::string& name) const {
  if (const auto found = entries_.find(name); found != entries_.end()) return found->second.current;
  return {.latest = last_versions_.of(name)};
}

void Catalog::check_version(const std::string& name, std::optional<std::uint64_t> wanted) const {
  if (wanted) protocol::check_version(name, current(name).version, *wanted);
}

Catalog::Outcome Catalog::erase(const std::string& name) {
  const protocol::Current removed = entries_.at(name).current;
  Outcome outcome{removed, VersionKey::of(name, removed), spare_of(name)};
  entries_.erase(name);
  tiered_.erase(name);
  state_.erase<EntryRecord>(name);
  last_versions_.note_removal(name);
  return outcome;
}

void Catalog::remember(const protocol::RequestId& request, protocol::Current result) {
  const std::uint64_t number = results_so_far_++;
  state_.put(result_name(number),
             ResultRecord{number, request.client, request.number, convert<CurrentRecord>(result)});
  add_result(number, request, result);
}

void Catalog::add_result(std::uint64_t number, const protocol::RequestId& request,
                         protocol::Current result) {
  const bool is_new = results_.emplace(request, result).second;
  invariant(is_new, "a request is applied once");
  recent_.emplace_back(number, request);
  if (recent_.size() <= remembered_results) return;
  auto oldest = recent_.front();
  recent_.pop_front();
  const auto beyond = std::ranges::next(results_.find(oldest.second), remembered_for_a_quiet_client,
                                        results_.end());
  if (beyond == results_.end() || beyond->first.client != oldest.second.client) {
    of_quiet_clients_.push_back(oldest);
    if (of_quiet_clients_.size() <= remembered_results) return;
    oldest = of_quiet_clients_.front();
    of_quiet_clients_.pop_front();
  }
  results_.erase(oldest.second);
  state_.erase<ResultRecord>(result_name(oldest.first));
}

}  // namespace tensorshm::daemon
