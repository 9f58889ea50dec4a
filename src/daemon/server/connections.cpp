#include "daemon/server/connections.hpp"

#include <algorithm>

#include "os/system_error.hpp"

namespace tensorshm::daemon {
namespace {

constexpr std::size_t max_connections = 8192;
constexpr std::size_t max_waiting = max_connections - 64;

/// Whether so many quarters of the reserve of descriptors are left.
bool has_reserve(int quarters) {
  const os::DescriptorRoom room = os::descriptor_room();
  return room.left >= std::clamp<std::int64_t>(room.limit / 8, 8, 64) * quarters / 4;
}

}  // namespace

void Connections::admit(os::Fd& socket, const std::optional<Error>& refusal) {
  // Somebody who is to be turned away displaces nobody.
  while (!refusal && (sessions_.size() >= max_connections || !has_reserve(2)) &&
         close_longest_idle()) {
  }
  if (sessions_.size() >= max_connections) {
    fail<OutOfMemory>("the daemon has {} connections, which is its limit; close some stores",
                      max_connections);
  }
  const SessionId id = ++last_session_;
  sessions_.try_emplace(
      id, events_, std::move(socket), in_flight_, [this, id] { on_readable(id); }, refusal);
}

void Connections::on_readable(SessionId id) {
  Session& session = sessions_.at(id);
  if (std::optional<Session::Request> request = session.receive()) {
    try {
      // Every request that leaves descriptors in the daemon brings one.
      if (!request->fds.empty() && request->type != protocol::Type::restart && !has_reserve(4))
        os::throw_errno("have the daemon keep more", EMFILE);
      router_.dispatch(id, session, std::move(*request));
    } catch (const Error& error) {
      session.refuse(error);
    }
  }
  if (session.ended()) close(id);
}

void Connections::close(SessionId id) {
  parked_.erase(id);
  sessions_.erase(id);
}

void Connections::close_all() {
  while (!sessions_.empty()) close(sessions_.begin()->first);
}

bool Connections::close_longest_idle() {
  std::optional<std::pair<os::Clock::time_point, SessionId>> oldest;
  for (const auto& [id, session] : sessions_) {
    const os::Clock::time_point heard = session.last_heard();
    if (session.is_idle() && (!oldest || heard < oldest->first)) oldest = {heard, id};
  }
  if (oldest) close(oldest->second);
  return oldest.has_value();
}

Session* Connections::find(SessionId id) {
  const auto found = sessions_.find(id);
  return found != sessions_.end() ? &found->second : nullptr;
}

void Connections::attempt_or_park(const Call& call, const std::string& name, Attempt attempt) {
  if (attempt(call.session)) return;
  if (parked_.size() >= max_waiting) {
    fail<OutOfMemory>("{} calls are waiting in the daemon, which is its limit", max_waiting);
  }
  while (!has_reserve(3)) {
    if (!close_longest_idle()) os::throw_errno("have the daemon keep a call waiting", EMFILE);
  }
  call.session.note_waiting();
  parked_[call.id] = {name, std::move(attempt)};
}

void Connections::wake(const std::string& name) {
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

}  // namespace tensorshm::daemon
