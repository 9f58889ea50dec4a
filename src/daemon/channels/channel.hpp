#pragma once

#include <functional>
#include <map>

#include "daemon/channels/records.hpp"
#include "daemon/members/roster.hpp"
#include "daemon/server/context.hpp"
#include "os/memfd.hpp"
#include "protocol/channel_messages.hpp"

namespace tensorshm::daemon {

/// The daemon's part in one channel: it gives members their slots, marks those that die, and keeps
/// each ring's descriptors for as long as a receiver could need them. No message passes through it.
/// Each member's open of a ring is a lease, so the ring counts until the last has unmapped it.
///
/// It commits each change before it shows it in the control block.
class Channel {
 public:
  using Saved = ChannelRecord;

  /// Its members and rings are those that the replicated state has under `saved.id`. `on_change`
  /// runs when a member pokes or ends, and may destroy the channel.
  Channel(Context& context, std::string name, const Saved& saved, os::SharedFd control,
          const std::function<void()>& on_change);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() = default;

  const Saved& saved() const { return saved_; }
  const os::SharedFd& control_fd() const { return control_fd_; }

  protocol::MemberId join(const protocol::Join& request, os::Fd liveness_pipe,
                          const protocol::HolderRecord& process);
  void add_ring(const protocol::RingInfo& info, std::vector<os::Fd> fds);
  protocol::NextRing::Reply next_ring(std::uint64_t after, std::vector<os::SharedFd>& fds) const;

  /// Charges for what the rings take by now.
  void recount();
  /// Lets go of the rings that nobody needs. False if nothing is left of the channel.
  bool settle();
  /// How many senders ended a queue that no receiver has ever joined, which is yet to hear of it.
  std::uint64_t unheard_endings() const;
  /// These two are for strict receivers.
  bool has_failure() const { return control().failed_sender.load() != 0; }
  void note_failure(protocol::MemberId sender) { control().failed_sender.store(sender); }

  /// Its members' calls throw Closed from now on, and nothing is left of it.
  void remove();
  /// Takes it out of the replicated state.
  void dissolve();

  protocol::ChannelReport report() const;

 private:
  using Member = Roster<MemberRecord>::Member;

  struct KeptRing {
    KeptRing(const RingRecord& saved, std::vector<os::SharedFd> fds, MemoryAccount& account);

    /// A ring's tables and notes take pages as they are used.
    Footprint footprint() const { return {{info.region}, fds[0]->allocated_bytes()}; }

    std::uint64_t number;
    protocol::RingInfo info;
    bool transient;
    std::vector<os::SharedFd> fds;
    os::SharedMemory memory;
    protocol::Ring ring;
    MemoryAccount::Charge charge;
    /// How many members had joined when it got its last message.
    std::optional<std::uint64_t> ended_at;
  };

  protocol::ChannelControl& control() const {
    return control_memory_.as<protocol::ChannelControl>();
  }
  std::string ring_name(std::uint64_t number) const;
  void commit();
  void update_control();
  std::uint32_t free_index();
  void check_mode(bool broadcast) const;
  void mark_if_dead(protocol::MemberId member_id);
  bool is_needed(KeptRing& kept) const;
  void release(KeptRing& kept);
  void report_ring(const KeptRing& kept, protocol::ChannelReport& report,
                   std::map<protocol::MemberId, protocol::MemberReport>& members) const;

  Context& context_;
  std::string name_;
  Saved saved_;
  os::SharedFd control_fd_;
  os::SharedMemory control_memory_;
  MemoryAccount::Charge control_charge_;
  Roster<MemberRecord> roster_;
  std::map<std::uint64_t, KeptRing> rings_;  // By number.
};

}  // namespace tensorshm::daemon
