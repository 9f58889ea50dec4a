#pragma once

#include <functional>
#include <map>

#include "daemon/events.hpp"
#include "os/memfd.hpp"
#include "protocol/group_messages.hpp"

namespace tensorshm::daemon {

/// The daemon's part in one group: it seats ranks, passes their buffers on, and fails the group
/// when one dies. It commits each change to the ledger before it shows it on the board.
class Group {
 public:
  /// What all groups share.
  struct Context {
    Events& events;
    Ledger& ledger;
    /// Runs when a rank ends, and may destroy the group.
    std::function<void(std::string name)> on_change;
  };

  /// The group's own record in the ledger, whose descriptor is the board.
  struct State {
    Id id{};
    std::int32_t size = 0;
    DeviceKind kind = DeviceKind::cpu;
    static auto fields(auto& self) { return std::tie(self.id, self.size, self.kind); }
  };
  static constexpr const char* prefix = "group/";

  /// Its ranks are those that the ledger has under `state.id`.
  Group(const Context& context, std::string name, const State& state, SharedFd board);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() = default;

  const Id& id() const { return state_.id; }
  const SharedFd& board_fd() const { return board_fd_; }

  void join(const protocol::JoinGroup& request, os::Fd lifeline,
            const protocol::HolderRecord& process);
  void offer(const protocol::Offer& request, std::vector<os::Fd> fds);
  protocol::Offered collect(std::int32_t rank, std::vector<SharedFd>& fds) const;

  /// Deals with ranks that have ended. False once the group can make no further call: its name is
  /// then free, so that the survivors can form another under it.
  bool settle();
  void remove() { board().fail(protocol::Mishap::Cause::removed, 0); }
  /// Takes it out of the ledger.
  void dissolve();

  protocol::GroupReport report() const;

 private:
  struct Joined {
    std::int32_t rank = 0;
    Id member{};
    protocol::HolderRecord process;
    std::optional<protocol::Offered> offered{};
    static auto fields(auto& self) {
      return std::tie(self.rank, self.member, self.process, self.offered);
    }
  };

  struct Rank : Joined {
    /// `fds` are the lifeline and then the offer's segments.
    Rank(const Joined& joined, std::vector<SharedFd> fds, Events& events,
         std::function<void()> on_lifeline)
        : Joined(joined),
          fds(std::move(fds)),
          lifeline(events, this->fds.at(0), std::move(on_lifeline)) {}

    std::vector<SharedFd> fds;
    Events::Watch lifeline;
  };

  protocol::Board& board() const { return board_memory_.as<protocol::Board>(); }
  std::string key_of(std::optional<std::int32_t> rank = {}) const;
  Rank& seat(const Joined& joined, const std::vector<SharedFd>& fds);
  void commit(const Rank& rank);
  void update_board();

  const Context& context_;
  std::string name_;
  State state_;
  SharedFd board_fd_;
  os::SharedMemory board_memory_;
  std::map<std::int32_t, Rank> ranks_;
};

}  // namespace tensorshm::daemon
