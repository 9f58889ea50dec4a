#include "protocol/channel_control.hpp"

#include <bit>

namespace tensorshm::protocol {

MemberState ChannelControl::member_at(std::uint32_t index) const {
  return std::bit_cast<MemberState>(members[index].state.load());
}

MemberState ChannelControl::state_of(MemberId member_id) const {
  const MemberState found = member_at(member_index(member_id));
  return found.member_id == member_id ? found : MemberState{member_id};
}

bool ChannelControl::has_lossless_receiver() const {
  bool found = false;
  for_each_member(
      [&](const MemberState& who) { found |= who.role == Role::receiver && who.is_active(); });
  return found;
}

void ChannelControl::admit(MemberState newcomer, std::int32_t pid) {
  const std::uint32_t number = member_index(newcomer.member_id);
  MemberSlot& slot = members[number];
  slot.rings_seen.store(0);
  slot.uses_gpu.store(0);
  slot.pid.store(pid);
  if (number >= members_used.load()) members_used.store(number + 1);
  slot.state.store(std::bit_cast<std::uint64_t>(newcomer));
}

void ChannelControl::set_presence(MemberId member_id, Presence presence) {
  for (MemberState before = state_of(member_id); before.is_present();
       before = state_of(member_id)) {
    MemberState after = before;
    after.presence = presence;
    if (before.role == Role::sender && !after.is_present()) {
      lost_sender.store(presence == Presence::dead ? member_id : 0);
      if (presence == Presence::dead) failed_sender.store(member_id);
    }
    if (members[member_index(member_id)].state.replace(std::bit_cast<std::uint64_t>(before),
                                                       std::bit_cast<std::uint64_t>(after))) {
      break;
    }
  }
  // Even with no change: the holder may have been killed just after making it.
  announce_change();
}

void ChannelControl::announce_change() {
  changes.add(1);
  arrivals.wake_all();
  space.wake_all();
}

}  // namespace tensorshm::protocol
