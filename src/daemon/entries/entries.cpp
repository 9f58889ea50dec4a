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

void Entries::get(Call& call, const protocol::Get& get) {
  protocol::Current current = catalog_.current(get.name);
  if (!has_news(get)) return call.session.reply(current);
  const auto fds = versions_.open(VersionKey::of(get.name, current), call.session.peer());
  current.opens = versions_.opens(VersionKey::of(get.name, current));
  context_.state.commit(ReplicatedState::Wait::no);
  call.log("opened", get.name, current.version);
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

void Entries::publish(Call& call, const protocol::Publish& publish) {
  // Whatever can fail comes before the catalog changes.
  if (publish.owner) owners_.admit({*publish.owner}, call.take_last_fd());
  std::optional<VersionTable::VersionState> prepared;
  if (!catalog_.has_applied(publish.request)) {
    standby_.require();
    context_.names.check(publish.name, *this);
    if (const protocol::Current now = catalog_.current(publish.name);
        publish.if_opens && now.version != 0 &&
        versions_.opens(VersionKey::of(publish.name, now)) != publish.if_opens) {
      fail<Conflict>("{} was opened while it was being moved", quote(publish.name));
    }
    prepared = versions_.prepare(publish, catalog_.resolve(publish.sources), std::move(call.fds));
  }
  const Peer& peer = call.session.peer();
  std::vector<os::SharedFd> lease;
  if (publish.wants_lease && prepared) lease.push_back(versions_.lease(*prepared, peer));
  const Catalog::Outcome outcome = catalog_.apply(publish);

  const VersionKey key = VersionKey::of(publish.name, outcome.result);
  if (prepared) {
    versions_.add(key, std::move(*prepared));
    context_.reservations.end(publish.id);
  } else if (publish.wants_lease && versions_.contains(key)) {
    lease.push_back(versions_.lease(key, peer));
  }
  call.log("published", publish.name, outcome.result.version);
  answer(call.id, outcome, std::move(lease), publish.waits_for_freeing);
  connections_.wake(publish.name);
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
  answer(call.id, outcome, {}, true);
  connections_.wake(remove.name);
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
  const auto page = versions_.list(list, manifests);
  call.session.reply(page, manifests);
}

void Entries::commit_and_free(const std::vector<VersionKey>& retired, std::function<void()> done) {
  RetiredFds all;
  for (const VersionKey& key : retired) all.add(versions_.retire(key));
  context_.state.commit();
  context_.closer.close(std::move(all), std::move(done));
}

// With `once_freed`, a caller can count on the memory of a version that nobody holds being free.
void Entries::answer(SessionId id, const Catalog::Outcome& outcome, std::vector<os::SharedFd> fds,
                     bool once_freed) {
  const std::function<void()> reply = [this, id, result = outcome.result, fds = std::move(fds)] {
    if (Session* session = connections_.find(id)) session->reply(result, fds);
  };
  std::vector<VersionKey> retired;
  if (outcome.retired) retired.push_back(*outcome.retired);
  commit_and_free(retired, once_freed ? reply : [] {});
  if (!once_freed) reply();
}

void Entries::on_owner(const Id& owner) {
  if (!owners_.at(owner).has_ended()) return;
  owners_.erase(owner);
  const Catalog::Ending ending = catalog_.end_owner(owner);
  commit_and_free(ending.retired, [] {});
  for (const VersionKey& key : ending.retired) {
    os::log([&] { return fmt::format("removed {}, whose owner has ended", quote(key.name)); });
    connections_.wake(key.name);
  }
  for (const std::string& name : ending.unclaimed) connections_.wake(name);
}

}  // namespace tensorshm::daemon
