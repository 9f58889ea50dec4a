#pragma once

#include <functional>
#include <map>
#include <ranges>

#include "daemon/failover/replicated_state.hpp"
#include "os/event_loop.hpp"

namespace tensorshm::daemon {

/// Who has joined something, and who has died. A member lives while it holds the other end of its
/// liveness pipe, on which it may also poke the daemon.
///
/// `Joined` is a record with a `key()`, whose first descriptor is that pipe. Changes go into the
/// replicated state, for the caller to commit.
template <class Joined>
class Roster {
 public:
  using Key = decltype(std::declval<Joined>().key());
  /// Runs when the member pokes or ends, and may destroy the roster.
  using Listener = std::function<void(Key)>;

  struct Member : Joined {
    Member(const Joined& joined, const std::vector<os::SharedFd>& fds, os::EventLoop& events,
           std::function<void()> on_readable)
        : Joined(joined),
          other_fds(fds.begin() + 1, fds.end()),
          liveness_pipe(events, fds.front(), std::move(on_readable)) {}

    /// Reads its pokes too.
    bool has_ended() const { return os::drain_liveness_pipe(liveness_pipe.fd()); }

    std::vector<os::SharedFd> other_fds;
    os::EventLoop::Watch liveness_pipe;
  };

  /// Its members are those that the state has for `whole`, the id of what they have joined.
  Roster(os::EventLoop& events, ReplicatedState& state, const std::optional<Id>& whole,
         Listener listener)
      : events_(events),
        state_(state),
        scope_(whole ? scope_of(*whole) : ""),
        listener_(std::move(listener)) {
    state.for_each<Joined>(
        [this](const auto& /*name*/, const Joined& joined, const auto& fds) { watch(joined, fds); },
        scope_);
  }

  /// Does nothing if a member has that key already.
  void admit(const Joined& joined, os::Fd liveness_pipe, std::vector<os::SharedFd> other_fds = {}) {
    if (members_.contains(joined.key())) return;
    other_fds.insert(other_fds.begin(), os::share(std::move(liveness_pipe)));
    save(watch(joined, other_fds));
  }
  /// After a change to the member.
  void save(const Member& member) {
    std::vector<os::SharedFd> fds{member.liveness_pipe.shared_fd()};
    fds.insert(fds.end(), member.other_fds.begin(), member.other_fds.end());
    state_.put<Joined>(name_of(member.key()), member, std::move(fds));
  }
  void erase(const Key& key) {
    state_.erase<Joined>(name_of(key));
    members_.erase(key);
  }
  void clear() {
    while (!members_.empty()) erase(members_.begin()->second.key());
  }

  /// Null if there is none.
  Member* find(const Key& key) {
    const auto found = members_.find(key);
    return found != members_.end() ? &found->second : nullptr;
  }
  /// The member that a request made, if this is a retry of it.
  const Member* joined_by(const Id& request) const {
    for (const Member& member : members()) {
      if (member.request == request) return &member;
    }
    return nullptr;
  }
  const Member& at(const Key& key) const { return members_.at(key); }
  bool contains(const Key& key) const { return members_.contains(key); }
  std::size_t size() const { return members_.size(); }
  /// In the order of their keys.
  auto members() const { return std::views::values(members_); }

 private:
  Member& watch(const Joined& joined, const std::vector<os::SharedFd>& fds) {
    os::make_nonblocking(*fds.front());
    const auto on_readable = [listener = listener_, key = joined.key()] { listener(key); };
    const auto [at, is_new] = members_.try_emplace(joined.key(), joined, fds, events_, on_readable);
    invariant(is_new, "no two members have one key");
    return at->second;
  }
  std::string name_of(const Key& key) const {
    if constexpr (std::is_integral_v<Key>) {
      return scope_ + std::to_string(key);
    } else {
      return scope_ + std::string(key.begin(), key.end());
    }
  }

  os::EventLoop& events_;
  ReplicatedState& state_;
  std::string scope_;
  Listener listener_;
  std::map<Key, Member> members_;
};

}  // namespace tensorshm::daemon
