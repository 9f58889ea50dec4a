#include "protocol/channel_tail.hpp"

namespace tensorshm::protocol {

void ChannelTail::give_hint(MemberId sender) {
  for (std::uint64_t position = next_hint_.load();;) {
    os::SharedWord<std::uint64_t>& word = hints_[position % kept_hints];
    const std::uint64_t found = word.load();
    if (const std::uint64_t end = found / max_members; end > position) {
      position = end;
    } else if (word.replace(found, (position + 1) * max_members + member_index(sender))) {
      return next_hint_.store(position + 1);
    }
  }
}

}  // namespace tensorshm::protocol
