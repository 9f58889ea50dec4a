#pragma once

#include <optional>

#include "protocol/channel_tail.hpp"

namespace tensorshm::channel {

/// A receiver's side of one ring: which message is next. It never waits, and touches nothing but
/// the ring and the control block. Not thread-safe.
class RingReader {
 public:
  enum class Look : std::uint8_t { message, pending, nothing, finished };

  struct Taken {
    std::uint32_t slot = 0;
    protocol::Generation generation = 0;
    std::uint64_t sequence = 0;
    std::uint64_t dropped = 0;
  };

  /// A `keep_last` of zero is a lossless receiver. `tail` is null if the channel has none.
  RingReader(protocol::ChannelControl& control, protocol::ChannelTail* tail, protocol::Ring ring,
             const protocol::RingInfo& info, protocol::MemberId self, std::uint64_t keep_last);

  /// Finds out whether the sender has ended or moved on, which look() does not.
  void refresh(bool has_lossless_receiver);
  bool sender_has_ended() const { return ended_; }
  bool sender_gives_hints() const { return ring_.header().gives_hints.load() != 0; }

  Look look();
  /// These two are about the message that look() has just found.
  std::int64_t sent_at() const { return ring_.slot(found_.slot).sent_at.load(); }
  /// Nothing if another got there first. Else the slot's `released` flag must be set in the end.
  std::optional<Taken> take();

 private:
  bool find_start();
  void skip_backlog();
  bool claim();

  protocol::ChannelControl& control_;
  os::Doorbell& space_bell_;
  protocol::Ring ring_;
  protocol::MemberId self_;
  protocol::MemberId sender_;
  bool broadcast_;
  std::uint64_t keep_last_;
  bool started_ = false;
  bool ended_ = false;
  bool discards_ = false;
  std::uint64_t cursor_;
  std::uint64_t expected_ = 0;   // The sequence that follows the last one taken.
  std::uint64_t ready_end_ = 0;  // Everything before it is ready or has passed.
  protocol::Ring::Probe found_;
};

}  // namespace tensorshm::channel
