#pragma once

#include <array>
#include <cstdint>

#include "protocol/ring.hpp"

namespace tensorshm::protocol {

/// What keeps a message's cost the same however many senders a channel has. It follows the control
/// block, where the memfd is large enough. The first release neither makes nor reads it, so each
/// ring's header says what its sender does with it.
class ChannelTail {  // NOLINT(clang-analyzer-optin.performance.Padding)
 public:
  static constexpr std::uint32_t kept_hints = 4096;

  /// With fewer members, looking at every ring costs less than a hint. It never turns false again.
  static bool is_crowded(const ChannelControl& control) { return control.members_used.load() > 8; }

  /// Tells every receiver to look at the sender's rings. A hint is one write, so a sender that is
  /// stopped or killed in here holds up no other.
  void give_hint(MemberId sender);

  /// A position from which to read the hints that are yet to come.
  std::uint64_t hints_given() const { return next_hint_.load(); }

  /// Calls `visit(member_index)` for each hint from `position`, which it moves on. False if some
  /// have been overwritten, so that any ring may have news.
  template <class Visit>
  bool read_hints(std::uint64_t& position, const Visit& visit) const {
    for (std::uint32_t count = 0; count <= kept_hints; ++count, ++position) {
      const std::uint64_t hint = hints_[position % kept_hints].load();
      const std::uint64_t end = hint / max_members;
      if (end <= position) return true;
      if (end != position + 1) {
        position = std::max(end, hints_given());
        break;
      }
      visit(static_cast<std::uint32_t>(hint % max_members));
    }
    return false;
  }

  os::Doorbell& own_bell(MemberId sender) { return own_bells_[member_index(sender)]; }

 private:
  /// It may lag, since it is written after the hint.
  alignas(64) os::SharedWord<std::uint64_t> next_hint_;
  /// Each is the index of a member slot, and above it one more than the hint's position.
  alignas(64) std::array<os::SharedWord<std::uint64_t>, kept_hints> hints_;
  std::array<os::Doorbell, max_members> own_bells_;
};

/// All of a channel's memfd.
struct ChannelMemory {
  ChannelControl control;
  ChannelTail tail;
};

/// The bell to ring after freeing some of a ring's space. `tail` is null if the channel has none.
inline os::Doorbell& space_bell(ChannelControl& control, ChannelTail* tail, const Ring& ring,
                                MemberId sender) {
  const bool has_own = tail != nullptr && ring.header().has_own_bell.load() != 0;
  return has_own ? tail->own_bell(sender) : control.space;
}

}  // namespace tensorshm::protocol
