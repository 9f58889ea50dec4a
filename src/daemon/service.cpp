#include "daemon/service.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "os/process.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {
namespace {

bool is_this_program(const os::Fd& program) {
  struct stat given{};
  struct stat own{};
  return ::fstat(program.get(), &given) == 0 && ::stat("/proc/self/exe", &own) == 0 &&
         given.st_dev == own.st_dev && given.st_ino == own.st_ino;
}

}  // namespace

Service::Service(os::EventLoop& events, ReplicatedState& state, StandbyLink& standby,
                 std::vector<Limit> limits)
    : standby_(standby),
      id_(os::random_id()),
      started_{id_, os::Clock::now().time_since_epoch().count()},
      context_(events, state, std::move(limits)),
      connections_(events, context_.router),
      entries_(context_, connections_, standby),
      channels_(context_),
      groups_(context_),
      caches_(context_) {
  context_.router.on(*this, &Service::status);
  context_.router.on(*this, &Service::restart);
  context_.router.on(*this, &Service::stop);
  state.for_each<StartRecord>([this](const auto&, auto first, const auto&) { started_ = first; });
  state.put({}, started_);
}

bool Service::idle() const {
  return connections_.size() == 0 && std::ranges::all_of(context_.names.owners(), [](auto* owner) {
           return owner->size() == 0;
         });
}

void Service::status(Call& call, const protocol::Status& /*status*/) {
  context_.state.commit();  // So that the standby that is named is alive.
  const auto uptime = std::chrono::floor<std::chrono::seconds>(os::Clock::now().time_since_epoch() -
                                                               os::Clock::duration(started_.at));
  protocol::Status::Reply reply{.release = TENSORSHM_RELEASE,
                                .daemon = started_.id,
                                .server = id_,
                                .pids = {::getpid()},
                                .entries = entries_.size(),
                                .nbytes = entries_.nbytes(),
                                .channels = channels_.size(),
                                .clients = connections_.size() - 1,
                                .uptime_seconds = static_cast<std::uint64_t>(uptime.count()),
                                .groups = groups_.size()};
  if (const auto standby = standby_.pid()) reply.pids.push_back(*standby);
  call.session.reply(reply);
}

void Service::restart(Call& call, const protocol::Restart& restart) {
  const os::Fd program = call.take_last_fd();
  if (call.session.user() != ::geteuid()) {
    fail<PermissionDenied>("only user {}, who runs the daemon, can restart it", ::geteuid());
  }
  if (restart.server == id_) upgrade(program);
  if (!is_this_program(program)) {
    fail<Conflict>("the server ended during the restart, and release {} goes on with nothing lost",
                   TENSORSHM_RELEASE);
  }
  call.session.reply(protocol::Nothing{});
}

void Service::upgrade(const os::Fd& program) {
  context_.state.commit();
  ReplicatedState::Records records = context_.state.records();
  try {
    standby_.upgrade(program, check_records(records), records);
  } catch (const Unsupported&) {
    // The first release has none of these kinds, and nothing that was stored is lost with them.
    const auto is_dispensable = [](const auto& item) {
      return item.first.starts_with(ReservationRecord::prefix) ||
             item.first.starts_with(EvictionsRecord::prefix) ||
             item.first.starts_with(FailureRecord::prefix);
    };
    if (std::erase_if(records, is_dispensable) == 0) throw;
  }
  standby_.upgrade(program, check_records(records), records);
}

void Service::stop(Call& call, const protocol::Stop& stop) {
  for (const NameOwner* owner : context_.names.owners()) {
    const std::size_t count = owner->size();
    if (count == 0 || stop.force) continue;
    fail<Conflict>("the daemon holds {} {}, which would be lost; use --force to stop it anyway",
                   count, count == 1 ? owner->kind().one : owner->kind().many);
  }
  stop_requested_ = true;
  call.session.reply(protocol::Nothing{});
}

}  // namespace tensorshm::daemon
