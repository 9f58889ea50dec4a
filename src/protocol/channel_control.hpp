#pragma once

#include <array>
#include <cstdint>

#include "os/doorbell.hpp"

namespace tensorshm::protocol {

/// Of the control block and of rings. Each channel has its own, which all of its members share. A
/// member asks for the first layout, unless one of its options needs a later one.
inline constexpr std::uint32_t first_channel_layout = 1;
inline constexpr std::uint32_t newest_channel_layout = 1;

inline constexpr std::uint32_t max_members = 1024;

/// The index of the member's slot, and above it a count that starts at 1 and tells its users apart.
using MemberId = std::uint32_t;

/// No member has this id. It stands for a sender of a channel that had the name just before.
inline constexpr MemberId earlier_sender = 1;

constexpr std::uint32_t member_index(MemberId member_id) { return member_id % max_members; }

enum class Role : std::uint8_t { sender, receiver, lossy_receiver };

enum class Presence : std::uint8_t {
  left,     ///< It has let go of everything. A member slot that was never used reads the same.
  joining,  ///< It does not have its lease yet.
  active,
  closed,  ///< A receiver that takes no more, and may still hold messages.
  dead,
};

struct MemberState {
  MemberId member_id = 0;
  Role role = Role::sender;
  Presence presence = Presence::left;
  std::uint16_t unused = 0;

  bool is_active() const { return presence == Presence::joining || presence == Presence::active; }
  bool is_present() const { return is_active() || presence == Presence::closed; }
};

/// The shared memory in which a channel's members see each other come and go. The daemon makes it,
/// and gives out the member slots. Here and in rings, words that change often have a cache line to
/// themselves.
struct ChannelControl {  // NOLINT(clang-analyzer-optin.performance.Padding)
  struct MemberSlot {
    os::SharedWord<std::uint64_t> state;
    /// The number of the last ring that a receiver has opened.
    os::SharedWord<std::uint64_t> rings_seen;
    os::SharedWord<std::int32_t> pid;
    /// A dead process's GPU writes on for a while, so this slot's flags must not go to another.
    os::SharedWord<std::uint32_t> uses_gpu;
  };

  MemberState member_at(std::uint32_t index) const;
  /// A member whose slot has gone to another reads as `left`.
  MemberState state_of(MemberId member_id) const;
  bool has_lossless_receiver() const;
  /// Announces nothing. A sender is to be counted only after it is admitted.
  void admit(MemberState newcomer, std::int32_t pid);
  /// Does nothing once the member has left or died.
  void set_presence(MemberId member_id, Presence presence);
  /// Makes every member look at the member slots and the counts again.
  void announce_change();

  /// For each member slot that has ever been used.
  template <class Visit>
  void for_each_member(const Visit& visit) const {
    const std::uint32_t count = std::min(members_used.load(), max_members);
    for (std::uint32_t index = 0; index < count; ++index) visit(member_at(index));
  }

  os::SharedWord<std::uint32_t> layout;
  os::SharedWord<std::uint32_t> changes;
  os::SharedWord<std::uint32_t> removed;
  os::SharedWord<std::uint32_t> members_used;
  os::SharedWord<std::uint64_t> rings_added;
  os::SharedWord<std::uint64_t> senders_joined;
  /// The id of the sender that ended last, if it died. Else zero.
  os::SharedWord<MemberId> lost_sender;
  /// The id of the last sender that died or closed after an error, or zero. It is never reset. The
  /// first release neither writes nor reads it.
  os::SharedWord<MemberId> failed_sender;
  /// Messages that lossy receivers missed.
  alignas(64) os::SharedWord<std::uint64_t> dropped;
  alignas(64) os::Doorbell arrivals;
  alignas(64) os::Doorbell space;
  alignas(64) std::array<MemberSlot, max_members> members;
};

}  // namespace tensorshm::protocol
