#pragma once

#include <functional>
#include <map>
#include <memory>

#include "daemon/closer.hpp"
#include "daemon/quota.hpp"
#include "os/memfd.hpp"
#include "protocol/channel_messages.hpp"

namespace tensorshm::daemon {

/// The daemon's part in one channel: it seats members, marks those that die, and keeps each ring's
/// descriptors for as long as a receiver could need them. No message passes through it.
///
/// It commits each change to the ledger before it shows it in the hub.
class Channel {
 public:
  /// What all channels share.
  struct Context {
    Events& events;
    Ledger& ledger;
    Closer& closer;
    Quota& quota;
    /// Runs when a member pokes or ends, and may destroy the channel.
    std::function<void(std::string name)> on_change;
  };

  /// The channel's own record in the ledger, whose descriptor is the hub.
  struct State {
    Id id{};
    std::optional<bool> broadcast{};
    std::uint64_t joins = 0;
    std::uint64_t senders_joined = 0;
    std::uint64_t rings_added = 0;
    std::uint32_t next_dead_seat = 0;
    bool ending_is_news = true;
    bool removed = false;
    // Those of rings that are gone, and of receivers that died.
    std::uint64_t sent = 0;
    std::uint64_t sent_bytes = 0;
    std::uint64_t lost = 0;
    static auto fields(auto& self) {
      return std::tie(self.id, self.broadcast, self.joins, self.senders_joined, self.rings_added,
                      self.next_dead_seat, self.ending_is_news, self.removed, self.sent,
                      self.sent_bytes, self.lost);
    }
  };
  static constexpr const char* prefix = "channel/";

  /// Its members and rings are those that the ledger has under `state.id`.
  Channel(const Context& context, std::string name, const State& state, SharedFd hub);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() = default;

  const Id& id() const { return state_.id; }
  const SharedFd& hub_fd() const { return hub_fd_; }

  protocol::Ticket join(const protocol::Join& request, os::Fd lifeline,
                        const protocol::HolderRecord& process);
  void add_ring(const protocol::RingInfo& info, std::vector<os::Fd> fds);
  protocol::NextRing::Reply next_ring(std::uint64_t after, std::vector<SharedFd>& fds) const;

  /// Lets go of the rings that nobody needs. False if nothing is left of the channel.
  bool settle();
  /// How many senders ended a queue that no receiver has ever joined, which is yet to hear of it.
  std::uint64_t unheard_endings() const;

  /// Its members' calls throw Closed from now on, and nothing is left of it.
  void remove();
  /// Takes it out of the ledger.
  void dissolve();

  protocol::ChannelReport report() const;

 private:
  struct Joined {
    protocol::Ticket ticket = 0;
    protocol::Join request;
    protocol::HolderRecord process;
    std::uint64_t join_number = 0;
    static auto fields(auto& self) {
      return std::tie(self.ticket, self.request, self.process, self.join_number);
    }
  };

  struct Member : Joined {
    Member(const Joined& joined, Events& events, SharedFd fd, std::function<void()> on_lifeline)
        : Joined(joined), lifeline(events, std::move(fd), std::move(on_lifeline)) {}

    Events::Watch lifeline;
  };

  struct Added {
    std::uint64_t number = 0;
    protocol::RingInfo info;
    bool transient = false;
    static auto fields(auto& self) { return std::tie(self.number, self.info, self.transient); }
  };

  struct KeptRing : Added {
    KeptRing(const Added& added, std::vector<SharedFd> fds, Quota& quota);

    std::vector<SharedFd> fds;
    os::SharedMemory memory;
    protocol::Ring ring;
    std::vector<Quota::Charge> charges;
    /// How many members had joined when it got its last message.
    std::optional<std::uint64_t> ended_at;
  };

  protocol::Hub& hub() const { return hub_memory_.as<protocol::Hub>(); }
  std::string key_of(const char* kind, std::optional<std::uint64_t> number = {}) const;
  void commit();
  void update_hub();
  void watch(const Joined& joined, const SharedFd& lifeline);
  std::uint32_t free_seat();
  void check_mode(bool broadcast) const;
  void on_lifeline(protocol::Ticket ticket);
  bool is_needed(KeptRing& kept) const;
  void release(KeptRing& kept);
  void report_ring(const KeptRing& kept, protocol::ChannelReport& report,
                   std::map<protocol::Ticket, protocol::MemberReport>& members) const;

  const Context& context_;
  std::string name_;
  State state_;
  SharedFd hub_fd_;
  os::SharedMemory hub_memory_;
  std::map<protocol::Ticket, Member> members_;
  std::map<std::uint64_t, KeptRing> rings_;  // By number.
};

}  // namespace tensorshm::daemon
