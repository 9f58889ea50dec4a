#pragma once

#include <memory>
#include <optional>

#include "client/client.hpp"
#include "group/watchdog.hpp"
#include "os/memfd.hpp"
#include "protocol/group_messages.hpp"
#include "tensorshm/group.hpp"
#include "tensorshm/store.hpp"

namespace tensorshm::group {

/// A rank's place in its group: the control block, the line to the daemon, and the watchdog.
class Membership {
 public:
  /// Joins, and waits until every rank has.
  Membership(const Store& store, std::string_view name, const GroupOptions& options,
             DeviceKind kind);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership() { leave(); }

  const std::string& name() const { return name_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  protocol::GroupControl& control() const { return memory_->as<protocol::GroupControl>(); }
  const std::shared_ptr<os::SharedMemory>& control_memory() const { return memory_; }

  /// Throws if the group has failed.
  void check() const;
  /// The same, and also if a rank has left, since then no further call can finish.
  void check_complete() const;
  /// Fails the group, for a call that cannot be finished.
  void give_up() const { control().fail(protocol::GroupFailure::Cause::gave_up, rank_); }

  /// The requests to the daemon that follow share one time-out, as those after joining do.
  void start_call() { deadline_ = os::Deadline(timeout_); }
  /// Requests to the daemon throw Closed from now on. Thread-safe.
  void end_calls() { client_.close(); }
  os::MappedFile reserve(std::vector<Region> regions, const std::function<void()>& allocate);
  void offer(const protocol::Offered& offered, std::span<const os::Fd> segments);
  void withdraw();
  Response<protocol::Collect> collect(int rank);

  /// This rank's waits end. The control block stays mapped.
  void leave() noexcept;
  bool has_left() const { return !liveness_pipe_; }

 private:
  void wait_for_everybody(const detail::Client& store) const;
  template <class Call>
  auto with_daemon(const Call& call);

  std::string name_;
  int rank_;
  int size_;
  Seconds timeout_;
  os::Deadline deadline_;
  detail::Client client_;  // Its own, since the store may be closed first.
  std::optional<os::LivenessPipe> liveness_pipe_;
  Id id_{};
  std::shared_ptr<os::SharedMemory> memory_;
  os::Fd lease_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace tensorshm::group
