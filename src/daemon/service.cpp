#include "daemon/service.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "core/text.hpp"
#include "os/lease.hpp"
#include "os/log.hpp"
#include "os/process.hpp"

namespace tensorshm::daemon {
namespace {

using protocol::decode_body;
using protocol::NameKind;

os::Fd take_last(std::vector<os::Fd>& fds) {
  if (fds.empty()) fail<FormatError>("a message lacks a descriptor");
  os::Fd last = std::move(fds.back());
  fds.pop_back();
  return last;
}

constexpr std::size_t max_connections = 8192;

const std::string owner_prefix = "owner/";
const std::string started_key = "started";

std::string owner_key(const Id& owner) {
  return owner_prefix + std::string(owner.begin(), owner.end());
}

void log_request(const Session& session, const char* deed, const std::string& name,
                 std::uint64_t version = 0) {
  os::log([&] {
    return fmt::format("process {} {} {}{}", session.peer().shown.pid, deed, quote(name),
                       version != 0 ? fmt::format(", version {}", version) : "");
  });
}

bool is_this_program(const os::Fd& program) {
  struct stat given{};
  struct stat own{};
  return ::fstat(program.get(), &given) == 0 && ::stat("/proc/self/exe", &own) == 0 &&
         given.st_dev == own.st_dev && given.st_ino == own.st_ino;
}

}  // namespace

Service::Service(Events& events, Ledger& ledger, KeeperLink& keeper, std::vector<Limit> limits)
    : events_(events),
      ledger_(ledger),
      keeper_(keeper),
      id_(os::random_id()),
      quota_(std::move(limits)),
      catalog_(ledger),
      holdings_(ledger, quota_),
      closer_(events),
      channels_(events, ledger, closer_, quota_),
      groups_(events, ledger) {
  ledger.for_each<Id>(owner_prefix, [this](const auto& /*key*/, const Id& owner, const auto& fds) {
    watch_owner(owner, fds.at(0));
  });
  started_ = {id_, os::Clock::now().time_since_epoch().count()};
  ledger.for_each<Start>(
      started_key, [this](const auto&, const Start& first, const auto&) { started_ = first; });
  ledger.put(started_key, started_);
}

void Service::admit(os::Fd& socket, const std::optional<Error>& refusal) {
  if (sessions_.size() >= max_connections) {
    fail<OutOfMemory>("the daemon has {} connections, which is its limit; close some stores",
                      max_connections);
  }
  const SessionId id = ++last_session_;
  sessions_.try_emplace(id, events_, std::move(socket), [this, id] { on_readable(id); }, refusal);
}

void Service::on_readable(SessionId id) {
  Session& session = sessions_.at(id);
  if (std::optional<Session::Request> request = session.receive()) {
    try {
      handle(id, session, std::move(*request));
    } catch (const Error& error) {
      session.refuse(error);
    }
  }
  if (session.ended()) {
    parked_.erase(id);
    sessions_.erase(id);
  }
  holdings_.sweep();
}

void Service::handle(SessionId id, Session& session, Session::Request request) {
  using protocol::Type;
  const std::string& packet = request.packet;
  switch (request.type) {
    case Type::get:
      return get(session, decode_body<protocol::Get>(packet));
    case Type::stat:
      return session.reply(stat(decode_body<protocol::Stat>(packet).name));
    case Type::wait: {
      const auto wait = decode_body<protocol::Wait>(packet);
      return attempt_or_park(id, wait.name, [this, wait](Session& waiter) {
        if (!has_news(wait)) return false;
        get(waiter, wait);
        return true;
      });
    }
    case Type::publish:
      return publish(id, decode_body<protocol::Publish>(packet), std::move(request.fds));
    case Type::remove:
      return remove(id, decode_body<protocol::Remove>(packet));
    case Type::claim:
      return claim(id, decode_body<protocol::Claim>(packet), std::move(request.fds));
    case Type::list: {
      std::vector<SharedFd> manifests;
      const auto page = holdings_.list(decode_body<protocol::List>(packet), manifests);
      return session.reply(page, manifests);
    }
    case Type::join: {
      const auto join = decode_body<protocol::Join>(packet);
      check_kind(join.name, NameKind::channel);
      log_request(session, "joins channel", join.name);
      return channels_.join(session, join, take_last(request.fds));
    }
    case Type::add_ring: {
      const auto add = decode_body<protocol::AddRing>(packet);
      holdings_.check_room({&add.ring.region, 1});
      return channels_.add_ring(session, add, std::move(request.fds));
    }
    case Type::room:
      holdings_.check_room(decode_body<protocol::Room>(packet).regions);
      return session.reply(protocol::Nothing{});
    case Type::next_ring:
      return channels_.next_ring(session, decode_body<protocol::NextRing>(packet));
    case Type::next_channel:
      return session.reply(channels_.next_channel(decode_body<protocol::NextChannel>(packet)));
    case Type::join_group: {
      const auto join = decode_body<protocol::JoinGroup>(packet);
      check_kind(join.name, NameKind::group);
      log_request(session, "joins group", join.name);
      return groups_.join(session, join, take_last(request.fds));
    }
    case Type::offer:
      return groups_.offer(session, decode_body<protocol::Offer>(packet), std::move(request.fds));
    case Type::collect:
      return groups_.collect(session, decode_body<protocol::Collect>(packet));
    case Type::next_group:
      return session.reply(groups_.next_group(decode_body<protocol::NextGroup>(packet)));
    case Type::status:
      return session.reply(status());
    case Type::restart:
      return restart(session, decode_body<protocol::Restart>(packet), take_last(request.fds));
    case Type::stop:
      return stop(session, decode_body<protocol::Stop>(packet));
    default:
      fail<FormatError>("there is no request of type {}", static_cast<int>(request.type));
  }
}

protocol::Current Service::stat(const std::string& name) {
  protocol::Current current = catalog_.current(name);
  if (channels_.contains(name)) current.kind = NameKind::channel;
  if (groups_.contains(name)) current.kind = NameKind::group;
  return current;
}

void Service::check_kind(const std::string& name, NameKind wanted) {
  const NameKind kind = stat(name).kind;
  if (kind == NameKind::absent || kind == wanted) return;
  constexpr std::array kinds{"nothing", "an entry", "a channel", "a group"};
  constexpr std::array ways{"", "open it with get()", "read it with receiver()",
                            "join it with group()"};
  const auto found = static_cast<std::size_t>(kind);
  fail<Conflict>("{} is {}, not {}; {}, or use another name", quote(name), kinds.at(found),
                 kinds.at(static_cast<std::size_t>(wanted)), ways.at(found));
}

bool Service::has_news(const protocol::Get& get) {
  check_kind(get.name, NameKind::entry);
  const protocol::Current current = catalog_.current(get.name);
  return current.version != 0 && current.id != get.known;
}

void Service::get(Session& session, const protocol::Get& get) {
  protocol::Current current = catalog_.current(get.name);
  if (!has_news(get)) return session.reply(current);
  const auto fds = holdings_.open(VersionKey::of(get.name, current), session.peer());
  current.opens = holdings_.opens(VersionKey::of(get.name, current));
  ledger_.commit(Ledger::Wait::no);
  log_request(session, "opened", get.name, current.version);
  session.reply(current, fds);
}

void Service::publish(SessionId id, const protocol::Publish& publish, std::vector<os::Fd> fds) {
  // Whatever can fail comes before the catalog changes.
  if (publish.owner) watch_owner(*publish.owner, share(take_last(fds)));
  std::optional<Holdings::Held> held;
  if (!catalog_.has_applied(publish.request)) {
    keeper_.require();
    check_kind(publish.name, NameKind::entry);
    if (const protocol::Current now = catalog_.current(publish.name);
        publish.if_opens && now.version != 0 &&
        holdings_.opens(VersionKey::of(publish.name, now)) != publish.if_opens) {
      fail<Conflict>("{} was opened while it was being moved", quote(publish.name));
    }
    held = holdings_.prepare(publish, catalog_.resolve(publish.sources), std::move(fds));
  }
  const Peer& peer = sessions_.at(id).peer();
  std::vector<SharedFd> lease;
  if (publish.wants_lease && held) lease.push_back(holdings_.lease(*held, peer));
  const Catalog::Outcome outcome = catalog_.apply(publish);

  const VersionKey key = VersionKey::of(publish.name, outcome.result);
  if (held) {
    holdings_.add(key, std::move(*held));
  } else if (publish.wants_lease && holdings_.contains(key)) {
    lease.push_back(holdings_.lease(key, peer));
  }
  log_request(sessions_.at(id), "published", publish.name, outcome.result.version);
  answer(id, outcome, std::move(lease), publish.waits_for_freeing);
  wake(publish.name);
}

void Service::remove(SessionId id, const protocol::Remove& remove) {
  if (!catalog_.has_applied(remove.request)) {
    if (remove.if_version) check_kind(remove.name, NameKind::entry);
    if (const NameKind kind = stat(remove.name).kind; kind > NameKind::entry) {
      catalog_.note_removal(remove.request, kind);
    }
    channels_.remove(remove.name);
    groups_.remove(remove.name);
  }
  const Catalog::Outcome outcome = catalog_.apply(remove);
  log_request(sessions_.at(id), "removed", remove.name, outcome.result.version);
  answer(id, outcome, {}, true);
  wake(remove.name);
}

void Service::claim(SessionId id, const protocol::Claim& claim, std::vector<os::Fd> fds) {
  watch_owner(claim.owner, share(take_last(fds)));
  attempt_or_park(id, claim.name, [this, claim](Session& claimant) {
    // A claim that was granted to a dead waiter would never end.
    const auto verdict =
        lifelines_.contains(claim.owner) ? catalog_.apply(claim) : protocol::Verdict::changed;
    if (verdict == protocol::Verdict::taken && claim.waits) return false;
    ledger_.commit();
    claimant.reply(verdict);
    return true;
  });
}

protocol::Status::Reply Service::status() {
  ledger_.commit();  // So that the keeper that is named is alive.
  const auto uptime = std::chrono::floor<std::chrono::seconds>(os::Clock::now().time_since_epoch() -
                                                               os::Clock::duration(started_.at));
  protocol::Status::Reply reply{.release = TENSORSHM_RELEASE,
                                .daemon = started_.id,
                                .server = id_,
                                .pids = {::getpid()},
                                .entries = catalog_.entries().size(),
                                .channels = channels_.size(),
                                .clients = sessions_.size() - 1,
                                .uptime_seconds = static_cast<std::uint64_t>(uptime.count()),
                                .groups = groups_.size()};
  if (const auto keeper = keeper_.pid()) reply.pids.push_back(*keeper);
  for (const auto& [name, record] : catalog_.entries()) reply.nbytes += record.nbytes;
  return reply;
}

void Service::restart(Session& session, const protocol::Restart& restart, const os::Fd& program) {
  if (session.user() != ::geteuid()) {
    fail<PermissionDenied>("only user {}, who runs the daemon, can restart it", ::geteuid());
  }
  if (restart.server == id_) keeper_.upgrade(program);
  if (!is_this_program(program)) {
    fail<Conflict>("the server ended during the restart, and release {} goes on with nothing lost",
                   TENSORSHM_RELEASE);
  }
  session.reply(protocol::Nothing{});
}

void Service::stop(Session& session, const protocol::Stop& stop) {
  const auto refuse_for = [&](std::size_t count, const char* one, const char* many) {
    if (count == 0 || stop.force) return;
    fail<Conflict>("the daemon holds {} {}, which would be lost; use --force to stop it anyway",
                   count, count == 1 ? one : many);
  };
  refuse_for(catalog_.entries().size(), "entry", "entries");
  refuse_for(channels_.size(), "channel", "channels");
  refuse_for(groups_.size(), "group", "groups");
  stop_requested_ = true;
  session.reply(protocol::Nothing{});
}

void Service::commit_and_free(const std::vector<VersionKey>& retired, std::function<void()> done) {
  std::vector<Holdings::Remains> all;
  for (const VersionKey& key : retired) all.push_back(holdings_.retire(key));
  ledger_.commit();
  std::vector<SharedFd> fds;
  std::uint64_t nbytes = 0;
  for (Holdings::Remains& remains : all) {
    os::end_lease(*remains.manifest);
    std::ranges::move(remains.fds, std::back_inserter(fds));
    nbytes += remains.nbytes;
  }
  closer_.close(std::move(fds), nbytes, std::move(done));
}

// With `once_freed`, a caller can count on the memory of a version that nobody holds being free.
void Service::answer(SessionId id, const Catalog::Outcome& outcome, std::vector<SharedFd> fds,
                     bool once_freed) {
  const std::function<void()> reply = [this, id, result = outcome.result, fds = std::move(fds)] {
    const auto session = sessions_.find(id);
    if (session != sessions_.end()) session->second.reply(result, fds);
  };
  std::vector<VersionKey> retired;
  if (outcome.retired) retired.push_back(*outcome.retired);
  commit_and_free(retired, once_freed ? reply : [] {});
  if (!once_freed) reply();
}

void Service::attempt_or_park(SessionId id, const std::string& name, Attempt attempt) {
  if (!attempt(sessions_.at(id))) parked_[id] = {name, std::move(attempt)};
}

void Service::wake(const std::string& name) {
  std::erase_if(parked_, [&](const auto& item) {
    const auto& [id, parked] = item;
    if (parked.name != name) return false;
    try {
      return parked.attempt(sessions_.at(id));
    } catch (const Error& error) {
      sessions_.at(id).refuse(error);
      return true;
    }
  });
}

void Service::watch_owner(const Id& owner, const SharedFd& lifeline) {
  if (lifelines_.try_emplace(owner, events_, lifeline, [this, owner] { end_owner(owner); })
          .second) {
    ledger_.put(owner_key(owner), owner, {lifeline});
  }
}

void Service::end_owner(Id owner) {
  lifelines_.erase(owner);
  ledger_.erase(owner_key(owner));
  const Catalog::Ending ending = catalog_.end_owner(owner);
  commit_and_free(ending.retired, [] {});
  for (const VersionKey& key : ending.retired) {
    os::log([&] { return fmt::format("removed {}, whose owner has ended", quote(key.name)); });
    wake(key.name);
  }
  for (const std::string& name : ending.unclaimed) wake(name);
}

}  // namespace tensorshm::daemon
