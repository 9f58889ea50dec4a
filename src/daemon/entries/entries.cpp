#include "daemon/entries/entries.hpp"

#include "core/text.hpp"
#include "os/log.hpp"

namespace tensorshm::daemon {

Entries::Entries(Context& context, Connections& connections, StandbyLink& standby)
    : NameOwner({protocol::NameKind::entry, "an", "entry", "entries", "open it with get()"}),
      context_(context),
      connections_(connections),
      standby_(standby),
      catalog_(context.state),
      versions_(context),
      tiers_(context.state, catalog_, versions_),
      evictor_(context, catalog_, tiers_, versions_),
      owners_(context.events, context.state, {}, [this](const Id& owner) { on_owner(owner); }) {
  context.names.add(*this);
  context.router.on(*this, &Entries::stat);
  context.router.on(*this, &Entries::get);
  context.router.on(*this, &Entries::get_held);
  context.router.offer(protocol::GetHeld::feature());
  context.router.on(*this, &Entries::wait);
  context.router.on(*this, &Entries::publish);
  context.router.on(*this, &Entries::remove);
  context.router.on(*this, &Entries::claim);
  context.router.on(*this, &Entries::list);
  context.router.on(*this, &Entries::room);
  context.router.on(*this, &Entries::reserve);
  context.router.on(*this, &Entries::usage);
  context.router.offer(protocol::account_feature);
  context.router.on(*this, &Entries::place);
  context.router.on(*this, &Entries::park);
  context.router.on(*this, &Entries::list_tiers);
  context.router.offer(protocol::tiers_feature);
}

std::uint64_t Entries::nbytes() const {
  std::uint64_t total = 0;
  for (const auto& [name, entry] : catalog_.entries()) total += entry.nbytes;
  return total;
}

void Entries::stat(Call& call, const protocol::Stat& stat) {
  protocol::Current current = catalog_.current(stat.name);
  if (const NameOwner* owner = context_.names.owner_of(stat.name))
    current.kind = owner->kind().on_wire;
  call.session.reply(current);
}

bool Entries::has_news(const protocol::Get& get) {
  context_.names.check(get.name, *this);
  const protocol::Current current = catalog_.current(get.name);
  return current.version != 0 && current.id != get.known;
}

std::vector<os::SharedFd> Entries::open(Call& call, const std::string& name,
                                        protocol::Current& current, bool is_use) {
  const VersionKey key = VersionKey::of(name, current);
  std::vector<os::SharedFd> fds = versions_.open(key, call.session.peer());
  current.opens = versions_.opens(key);
  if (is_use) versions_.note_use(key);
  context_.state.commit(ReplicatedState::Wait::no);
  call.log("opened", name, current.version);
  return fds;
}

void Entries::get(Call& call, const protocol::Get& get) {
  protocol::Current current = catalog_.current(get.name);
  if (!has_news(get)) {
    if (current.version != 0) versions_.note_use(VersionKey::of(get.name, current));
    return call.session.reply(current);
  }
  const auto fds = open(call, get.name, current, true);
  if (evictor_.must_ask(get.name, os::Clock::now())) current.latest = 0;
  call.session.reply(current, fds);
}

void Entries::get_held(Call& call, const protocol::GetHeld& get) {
  const std::optional<VersionKey> key = versions_.find(get.name, get.id);
  const auto fds = key ? versions_.open(*key, call.session.peer()) : std::vector<os::SharedFd>();
  if (!key || fds.empty()) return call.session.reply(protocol::GetHeld::Reply{});
  context_.state.commit(ReplicatedState::Wait::no);
  call.log("opened", get.name, key->version);
  const protocol::Current found{key->version, get.id, catalog_.current(get.name).latest,
                                protocol::NameKind::entry, key->moves};
  call.session.reply(protocol::GetHeld::Reply{found}, fds);
}

void Entries::wait(Call& call, const protocol::Wait& wait) {
  connections_.attempt_or_park(call, wait.name, [this, id = call.id, wait](Session& waiter) {
    if (!has_news(wait)) return false;
    Call resumed{id, waiter, {}};
    get(resumed, wait);
    return true;
  });
}

template <class Reply>
void Entries::add_copy(Call& call, const protocol::Place& place) {
  const protocol::Publish& publish = place.publish;
  // Whatever can fail comes before the catalog changes.
  if (publish.owner) owners_.admit({*publish.owner}, call.take_last_fd());
  const Peer& peer = call.session.peer();
  std::vector<os::SharedFd> lease;
  Catalog::Outcome outcome;
  if (catalog_.has_applied(publish.request)) {
    outcome = catalog_.apply(publish);
    const auto key = versions_.find(publish.name, outcome.result.id);
    if (publish.wants_lease && key) lease.push_back(versions_.lease(*key, peer));
  } else {
    standby_.require();
    context_.names.check(publish.name, *this);
    const TierRecord* tier = tiers_.find(publish.name);
    if (publish.if_opens && tier != nullptr &&
        versions_.opens(tiers_.key_of(publish.name)) != publish.if_opens) {
      fail<Conflict>("{} was opened while it was being moved", quote(publish.name));
    }
    const bool evictable = publish.moved_from ? tier != nullptr && tier->evictable
                                              : place.placing == protocol::Placing::evictable;
    catalog_.check_conditions(publish);
    const auto make_room = [&](const Footprint& wanted) {
      if (publish.sources.empty()) give_way(wanted, publish.name);  // They must not be evicted.
    };
    VersionTable::VersionState copy = versions_.prepare(publish, catalog_.resolve(publish.sources),
                                                        std::move(call.fds), evictable, make_room);
    if (publish.wants_lease) lease.push_back(versions_.lease(copy, peer));
    outcome = tiers_.place(place, std::move(copy));
    context_.reservations.end(publish.id);
  }
  call.log("published", publish.name, outcome.result.version);
  const auto reply = [body = Reply{outcome.result}, lease](Session& it) { it.reply(body, lease); };
  conclude(call.id, {versions_.retire(outcome.all_retired()), {publish.name}},
           publish.waits_for_freeing ? std::function<void(Session&)>(reply) : nullptr);
  if (!publish.waits_for_freeing) reply(call.session);
}

void Entries::publish(Call& call, const protocol::Publish& publish) {
  add_copy<protocol::Current>(call, {publish});
}

void Entries::place(Call& call, const protocol::Place& place) {
  add_copy<protocol::Place::Reply>(call, place);
}

void Entries::remove(Call& call, const protocol::Remove& remove) {
  if (!catalog_.has_applied(remove.request)) {
    if (remove.if_version) context_.names.check(remove.name, *this);
    if (const NameOwner* owner = context_.names.owner_of(remove.name);
        owner != nullptr && owner != this) {
      catalog_.note_removal(remove.request, owner->kind().on_wire);
    }
    for (NameOwner* owner : context_.names.owners()) owner->on_removal(remove.name);
  }
  const Catalog::Outcome outcome = catalog_.apply(remove);
  call.log("removed", remove.name, outcome.result.version);
  conclude(call.id, {versions_.retire(outcome.all_retired()), {remove.name}},
           [removed = outcome.result](Session& it) { it.reply(removed); });
}

void Entries::claim(Call& call, const protocol::Claim& claim) {
  // A client that ends its claim and at once asks again may be heard before its pipe is.
  if (const std::optional<Id> holder = catalog_.claimant(claim.name)) on_owner(*holder);
  owners_.admit({claim.owner}, call.take_last_fd());
  connections_.attempt_or_park(call, claim.name, [this, claim](Session& claimant) {
    // A claim that was granted to a dead waiter would never end.
    const auto verdict =
        owners_.contains(claim.owner) ? catalog_.apply(claim) : protocol::Verdict::changed;
    if (verdict == protocol::Verdict::taken && claim.waits) return false;
    context_.state.commit();
    claimant.reply(verdict);
    return true;
  });
}

void Entries::list(Call& call, const protocol::List& list) {
  std::vector<os::SharedFd> manifests;
  const auto page = versions_.list(list, catalog_, manifests);
  call.session.reply(page, manifests);
}

void Entries::list_tiers(Call& call, const protocol::ListTiers& list) {
  std::vector<os::SharedFd> manifests;
  protocol::ListTiers::Reply reply{versions_.list(list.list, catalog_, manifests)};
  for (const protocol::Listed& it : reply.page.versions) reply.tiers.push_back(tiers_.describe(it));
  call.session.reply(reply, manifests);
}

void Entries::conclude(SessionId id, Tiers::Aftermath after, std::function<void(Session&)> reply) {
  context_.state.commit();
  context_.closer.close(std::move(after.retired), [this, id, reply = std::move(reply)] {
    if (Session* session = connections_.find(id); session != nullptr && reply) reply(*session);
  });
  for (const std::string& name : after.changed_names) connections_.wake(name);
}

void Entries::on_owner(const Id& owner) {
  if (!owners_.at(owner).has_ended()) return;
  owners_.erase(owner);
  const Catalog::Ending ending = catalog_.end_owner(owner);
  RetiredFds retired = versions_.retire(ending.retired);
  retired.add(versions_.retire(ending.dropped_spares));
  context_.state.commit();
  context_.closer.close(std::move(retired));
  for (const VersionKey& key : ending.retired) {
    os::log([&] { return fmt::format("removed {}, whose owner has ended", quote(key.name)); });
    connections_.wake(key.name);
  }
  for (const std::string& name : ending.unclaimed) connections_.wake(name);
}

}  // namespace tensorshm::daemon
