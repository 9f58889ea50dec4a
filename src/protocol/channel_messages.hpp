#pragma once

#include "protocol/messages.hpp"
#include "protocol/ring.hpp"

// A member talks to the daemon only to join, and when rings are added.

namespace tensorshm::protocol {

/// The daemon keeps ChannelControl::failed_sender.
inline constexpr std::string_view strict_feature = "strict receivers";

/// Makes the channel if need be. It carries the member's liveness pipe, and the reply the control
/// block. A byte on the liveness pipe asks the daemon to see what the channel no longer needs.
struct Join {
  static constexpr Type type = Type::join;
  struct Reply {
    Id channel{};
    MemberId member_id = 0;
    static auto fields(auto& self) { return std::tie(self.channel, self.member_id); }
  };
  std::uint32_t layout = first_channel_layout;
  std::string name{};
  Id member{};  ///< Random, so that a retry gets the same id.
  Role role = Role::sender;
  bool broadcast = false;
  bool transient = false;
  std::uint64_t keep_last = 0;
  static auto fields(auto& self) {
    return std::tie(self.layout, self.name, self.member, self.role, self.broadcast, self.transient,
                    self.keep_last);
  }
};

/// Carries the ring, and then the segments of its region.
struct AddRing {
  static constexpr Type type = Type::add_ring;
  using Reply = Nothing;
  std::string name;
  Id channel{};
  RingInfo ring;
  static auto fields(auto& self) { return std::tie(self.name, self.channel, self.ring); }
};

/// The first ring whose number is above `after`. The reply carries what AddRing did.
struct NextRing {
  static constexpr Type type = Type::next_ring;
  struct Reply {
    /// With no ring, the number of the last that was ever added.
    std::uint64_t number = 0;
    std::optional<RingInfo> ring{};
    static auto fields(auto& self) { return std::tie(self.number, self.ring); }
  };
  std::string name;
  Id channel{};
  std::uint64_t after = 0;
  static auto fields(auto& self) { return std::tie(self.name, self.channel, self.after); }
};

struct MemberReport {
  HolderRecord process;
  Role role = Role::sender;
  std::uint64_t held = 0;
  std::uint64_t held_bytes = 0;
  /// For a sender, its messages that somebody is yet to receive. For a receiver in broadcast mode,
  /// those that it is yet to receive.
  std::uint64_t waiting = 0;
  static auto fields(auto& self) {
    return std::tie(self.process, self.role, self.held, self.held_bytes, self.waiting);
  }
};

struct ChannelReport {
  std::string name;
  Id id{};
  std::optional<bool> broadcast{};  ///< Unset until a sender has joined.
  std::vector<Region> regions{};    ///< One for each device, with the size of all its rings there.
  std::uint64_t depth = 0;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t waiting = 0;
  std::uint64_t sent = 0;
  std::uint64_t sent_bytes = 0;
  std::uint64_t dropped = 0;
  std::uint64_t lost = 0;  ///< Held by receivers when they died.
  std::vector<MemberReport> members{};
  static auto fields(auto& self) {
    return std::tie(self.name, self.id, self.broadcast, self.regions, self.depth,
                    self.capacity_bytes, self.waiting, self.sent, self.sent_bytes, self.dropped,
                    self.lost, self.members);
  }
};

/// The first channel after the name `after` whose name starts with `prefix`.
struct NextChannel {
  static constexpr Type type = Type::next_channel;
  using Reply = std::optional<ChannelReport>;
  std::string prefix;
  std::string after{};
  static auto fields(auto& self) { return std::tie(self.prefix, self.after); }
};

}  // namespace tensorshm::protocol
