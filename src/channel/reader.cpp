#include "channel/reader.hpp"

namespace tensorshm::channel {

using protocol::SlotClaim;
using ProbeState = protocol::Ring::Probe::State;

RingReader::RingReader(protocol::ChannelControl& control, protocol::ChannelTail* tail,
                       protocol::Ring ring, const protocol::RingInfo& info, protocol::MemberId self,
                       std::uint64_t keep_last)
    : control_(control),
      space_bell_(protocol::space_bell(control, tail, ring, info.sender)),
      ring_(ring),
      self_(self),
      sender_(info.sender),
      broadcast_(info.broadcast),
      keep_last_(keep_last),
      cursor_(info.first_sequence) {}

void RingReader::refresh(bool has_lossless_receiver) {
  ended_ = !control_.state_of(sender_).is_active() || ring_.header().retired.load() != 0;
  // What a lossy receiver of a queue passes over is left to a lossless one, if there is any.
  discards_ = !broadcast_ && keep_last_ != 0 && !has_lossless_receiver;
}

bool RingReader::find_start() {
  if (!broadcast_) ring_.seek(cursor_);
  const protocol::Ring::RowHeader& row = ring_.row(self_);
  const bool admitted = row.admitted.load() == self_;
  if (broadcast_) {
    if (!admitted) return false;
    cursor_ = row.first_sequence.load();
  }
  expected_ = admitted ? std::min(cursor_, row.first_sequence.load()) : cursor_;
  return started_ = true;
}

RingReader::Look RingReader::look() {
  if (!started_ && !find_start()) return ended_ ? Look::finished : Look::nothing;
  if (keep_last_ != 0) skip_backlog();
  found_ = ring_.seek(cursor_);
  if (found_.state == ProbeState::ready) return Look::message;
  if (!ended_) return found_.state == ProbeState::pending ? Look::pending : Look::nothing;
  // The dead sender's GPU may yet finish this message, but nobody is to wait for that.
  if (found_.state == ProbeState::pending) ring_.header().cut.replace(0, cursor_ + 1);
  return Look::finished;
}

void RingReader::skip_backlog() {
  ready_end_ = std::max(ready_end_, cursor_);
  for (std::uint32_t steps = 0; steps < ring_.depth(); ++steps, ++ready_end_) {
    if (ring_.seek(ready_end_).state != ProbeState::ready) break;
  }
  const std::uint64_t oldest_kept = ready_end_ - std::min(ready_end_, keep_last_);
  for (; discards_ && cursor_ < oldest_kept; ++cursor_) {
    const protocol::Ring::Probe old = ring_.seek(cursor_);
    if (cursor_ >= oldest_kept || old.state != ProbeState::ready) break;
    if (ring_.take_back(old.slot, old.generation)) {
      control_.dropped.add(1);
      space_bell_.ring();
    }
  }
  cursor_ = std::max(cursor_, oldest_kept);
}

bool RingReader::claim() {
  os::SharedWord<std::uint64_t>& word = ring_.slot(found_.slot).claim;
  const std::uint64_t open = SlotClaim{SlotClaim::open, found_.generation}.word();
  if (!broadcast_) return word.replace(open, SlotClaim{self_, found_.generation}.word());
  if (keep_last_ == 0) {
    ring_.taken(self_, found_.slot).store(found_.generation);
    return true;
  }
  // A sender that takes a message back marks it gone, and then looks at this flag.
  ring_.taken(self_, found_.slot).announce(found_.generation);
  if (word.load() == open) return true;
  ring_.released(self_, found_.slot).announce(found_.generation);
  space_bell_.ring();
  return false;
}

std::optional<RingReader::Taken> RingReader::take() {
  const std::uint64_t sequence = cursor_++;
  if (!claim()) return std::nullopt;
  const std::uint64_t dropped = keep_last_ != 0 ? sequence - expected_ : 0;
  expected_ = cursor_;
  if (broadcast_) {
    ring_.row(self_).next_sequence.store(cursor_);
    if (dropped != 0) control_.dropped.add(dropped);
  }
  return Taken{found_.slot, found_.generation, sequence, dropped};
}

}  // namespace tensorshm::channel
