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

}  // namespace

Catalog::Catalog(ReplicatedState& state)
    : state_(state),
      last_versions_(state, [this](const std::string& name) { return entries_.contains(name); }) {
  state.for_each<EntryRecord>([this](const auto& name, const auto& saved, const auto& /*fds*/) {
    entries_[name] = {convert<protocol::Current>(saved.current), saved.nbytes, saved.owner};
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

Catalog::Entry Catalog::entry_for(const protocol::Publish& publish) const {
  const protocol::Current before = current(publish.name);
  if (!publish.moved_from) {
    const std::uint64_t version = before.latest + 1;
    return {
        {version, publish.id, version, protocol::NameKind::entry}, publish.nbytes, publish.owner};
  }
  if (before.version == 0 || before.id != *publish.moved_from) {
    fail<Conflict>("{} was replaced or removed while it was being moved", quote(publish.name));
  }
  Entry moved = entries_.at(publish.name);
  moved.current.id = publish.id;
  ++moved.current.moves;
  moved.nbytes = publish.nbytes;
  return moved;
}

Catalog::Outcome Catalog::apply(const protocol::Publish& publish) {
  if (const auto done = results_.find(publish.request); done != results_.end())
    return {done->second};
  check_name(publish.name);
  check_version(publish.name, publish.if_version);
  const Entry entry = entry_for(publish);
  invariant(entry.current.version == last_versions_.of(publish.name) + (publish.moved_from ? 0 : 1),
            "a name's versions go up by one, and a move keeps the latest");
  Outcome outcome{entry.current};
  if (const auto old = entries_.find(publish.name); old != entries_.end())
    outcome.retired = VersionKey::of(publish.name, old->second.current);
  entries_[publish.name] = entry;
  state_.put(publish.name,
             EntryRecord{convert<CurrentRecord>(entry.current), entry.nbytes, entry.owner});
  last_versions_.note_version(publish.name, entry.current.version);
  remember(publish.request, entry.current);
  return outcome;
}

Catalog::Outcome Catalog::apply(const protocol::Remove& remove) {
  if (const auto done = results_.find(remove.request); done != results_.end())
    return {done->second};
  check_version(remove.name, remove.if_version);
  const protocol::Current removed = current(remove.name);
  if (removed.version == 0) fail<NotFound>("there is no entry {} to remove", quote(remove.name));
  remember(remove.request, removed);
  return {removed, erase(remove.name)};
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
  for (const VersionKey& key : ending.retired) erase(key.name);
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

std::optional<VersionKey> Catalog::erase(const std::string& name) {
  const auto node = entries_.extract(name);
  if (node.empty()) return std::nullopt;
  state_.erase<EntryRecord>(name);
  last_versions_.note_removal(name);
  return VersionKey::of(name, node.mapped().current);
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
