#pragma once

#include <functional>

#include "daemon/groups/records.hpp"
#include "daemon/members/roster.hpp"
#include "daemon/server/context.hpp"
#include "os/memfd.hpp"
#include "protocol/group_messages.hpp"

namespace tensorshm::daemon {

/// The daemon's part in one group: it admits ranks, passes their buffers on, and fails the group
/// when one dies. It commits each change before it shows it in the control block.
class Group {
 public:
  using Saved = GroupRecord;

  /// Its ranks are those that the replicated state has under `saved.id`. `on_change` runs when a
  /// rank ends, and may destroy the group.
  Group(Context& context, std::string name, const Saved& saved, os::SharedFd control,
        const std::function<void()>& on_change);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() = default;

  const Saved& saved() const { return saved_; }
  const os::SharedFd& control_fd() const { return control_fd_; }

  void join(const protocol::JoinGroup& request, os::Fd liveness_pipe,
            const protocol::HolderRecord& process);
  void offer(const protocol::Offer& request, std::vector<os::Fd> fds);
  protocol::Offered collect(std::int32_t number, std::vector<os::SharedFd>& fds);

  /// Deals with ranks that have ended. False once the group can make no further call: its name is
  /// then free, so that the survivors can form another under it.
  bool settle();
  void remove() { control().fail(protocol::GroupFailure::Cause::removed, 0); }
  /// Takes it out of the replicated state.
  void dissolve();

  protocol::GroupReport report() const;

 private:
  using Rank = Roster<RankRecord>::Member;

  protocol::GroupControl& control() const { return control_memory_.as<protocol::GroupControl>(); }
  void commit();
  void update_control();

  ReplicatedState& state_;
  std::string name_;
  Saved saved_;
  os::SharedFd control_fd_;
  os::SharedMemory control_memory_;
  MemoryAccount::Charge control_charge_;
  Roster<RankRecord> roster_;
};

}  // namespace tensorshm::daemon
