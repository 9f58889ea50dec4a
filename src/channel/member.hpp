#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "client/client.hpp"
#include "os/memfd.hpp"
#include "protocol/channel_messages.hpp"
#include "protocol/channel_tail.hpp"
#include "tensorshm/store.hpp"

namespace tensorshm::channel {

/// A membership of a channel, and the line to the daemon that goes with it. Thread-safe.
class Member {
 public:
  /// Joins the channel `request.name`.
  Member(const Store& store, protocol::Join request);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() { leave(protocol::Presence::left); }

  const std::string& name() const { return name_; }
  protocol::ChannelControl& control() const { return control_->as<protocol::ChannelControl>(); }
  /// Null if the first release's daemon made the channel.
  protocol::ChannelTail* tail() const { return tail_; }
  protocol::MemberId member_id() const { return membership_.member_id; }
  bool inherited() const { return stamp_.inherited(); }

  /// These throw Closed.
  void check_own_process() const {
    if (inherited()) throw_inherited();
  }
  void check_not_removed() const {
    if (control().removed.load() != 0) throw_removed();
  }

  /// Whether the daemon that knew the channel has been seen to end for good. Nobody can join then,
  /// and no ring can be added or opened.
  bool is_orphaned() const { return is_orphaned_; }
  /// Throws PeerLost. `peer` is the kind of member that this one waits for.
  [[noreturn]] void throw_orphaned(std::string_view peer) const;

  /// These throw PeerLost if the daemon that knew the channel is gone.
  os::MappedFile reserve(const Region& region, const std::function<void()>& allocate,
                         Seconds timeout);
  void add_ring(const protocol::RingInfo& info, std::span<const int> fds, Seconds timeout);
  Response<protocol::NextRing> next_ring(std::uint64_t after);

  /// Call it before a GPU gets to set this member's flags.
  void note_gpu_use();
  /// Has the daemon see what the channel no longer needs.
  void poke();
  /// Notices the daemon's end, and marks members that were dead at its last look too. The daemon
  /// marks them at once; this is for when it is gone or stopped. False, and it looks at no member,
  /// if it has done so in the last half second.
  bool look_for_deaths();
  /// Calls to the daemon throw Closed from now on.
  void end_calls() { client_.close(); }
  /// The control block stays mapped.
  void leave(protocol::Presence as) noexcept;

 private:
  [[noreturn]] void throw_inherited() const;
  [[noreturn]] void throw_removed() const;
  /// True if that is news.
  bool look_for_daemons_end();
  template <class Call>
  auto with_daemon(const Call& call);

  std::string name_;
  os::ForkStamp stamp_;
  detail::Client client_;  // Its own, since the store may be closed first.
  protocol::Join::Reply membership_;
  std::optional<os::SharedMemory> control_;
  protocol::ChannelTail* tail_ = nullptr;
  std::atomic<bool> is_orphaned_{false};
  std::mutex mutex_;
  std::optional<os::LivenessPipe> liveness_pipe_;
  os::Fd lease_;
  os::Clock::time_point last_look_ = os::Clock::now();
  std::vector<protocol::MemberId> seen_dead_;
  std::uint32_t next_suspect_ = 0;
};

}  // namespace tensorshm::channel
