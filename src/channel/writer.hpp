#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "channel/space.hpp"
#include "protocol/channel_tail.hpp"

namespace tensorshm::channel {

/// A sender's side of a ring: which slots and bytes are free. It never waits, and touches nothing
/// but the ring and the control block. Not thread-safe.
class RingWriter {
 public:
  struct Needs {
    std::uint64_t nbytes = 0;      ///< What counts against the capacity.
    std::uint64_t data_bytes = 0;  ///< With padding.
    std::uint64_t notes_bytes = 0;
  };

  struct Allocation {
    std::uint32_t slot = 0;
    protocol::Generation generation = 0;
    std::uint64_t data_at = 0;
    std::uint64_t notes_at = 0;
  };

  /// `tail` is null if the channel has none. Nobody else may have the ring yet.
  RingWriter(protocol::ChannelControl& control, protocol::ChannelTail* tail, protocol::Ring ring,
             const protocol::RingInfo& info);

  /// Each allocation must be published or abandoned, and its slot's `ready` flag must be set, in
  /// either order. A `patient` call leaves the newest message to a lossy receiver that is likely to
  /// come for it in a moment.
  std::optional<Allocation> try_reserve(const Needs& needs, bool patient = false);
  /// These two are about why try_reserve() has just failed.
  bool spared_newest() const { return spared_newest_; }
  /// There is room, but not in one piece, and all that is in the way has been received.
  bool is_fragmented(const Needs& needs) const;
  /// Returns the sequence.
  std::uint64_t publish(const Allocation& allocation, const protocol::Ring::Envelope& envelope);
  void abandon(const Allocation& allocation);
  /// No more is published here. Everything that was must be ready.
  void retire();

  /// A dead receiver's GPU may still write to the ring, so it gives out no more allocations.
  bool poisoned() const { return poisoned_; }
  bool all_ready() const;
  /// Whether receivers have taken everything that is in flight.
  bool all_received() const;
  /// Whether messages wait for a receiver, and none is connected.
  bool lacks_a_receiver() const;
  /// It changes whenever space returns.
  std::uint64_t slots_freed() const { return slots_freed_; }
  /// Whether space may come free without a bell.
  bool depends_on_gpu() const { return has_gpu_receiver_ || !all_flagged(); }
  std::uint64_t next_sequence() const { return next_sequence_; }
  /// Who has the space, for an error message.
  std::string describe_usage() const;

 private:
  struct Use {
    Allocation allocation;
    Needs needs;
    std::optional<std::uint64_t> sequence;  ///< Unset if it was abandoned.
  };

  struct Reader {
    protocol::MemberState who;
    std::uint64_t first_sequence = 0;
  };

  /// Why a slot is not free, from the weakest reason up.
  enum class Keep : std::uint8_t { free, wanted_by_lossy, needed };

  void refresh_readers();
  std::optional<Allocation> allocate(const Needs& needs);
  bool order_has_room();
  bool is_ready(const Use& use) const;
  bool all_flagged() const;
  Keep keep_of(const Use& use);
  Keep keep_in_queue(const Use& use, protocol::MemberId holder);
  Keep keep_in_broadcast(const Use& use, bool open) const;
  bool try_free(std::uint32_t slot);
  bool evict_one(bool patient);
  bool is_awaited(const Use& use) const;

  protocol::ChannelControl& control_;
  protocol::ChannelTail* tail_;
  os::Doorbell& space_bell_;
  protocol::Ring ring_;
  protocol::RingInfo info_;
  Space data_;
  Space notes_;
  std::vector<Use> uses_;  // By slot.
  std::vector<std::uint32_t> free_slots_;
  std::deque<std::uint32_t> in_flight_;  // Oldest first.
  std::uint64_t used_bytes_ = 0;
  std::uint64_t sent_bytes_ = 0;
  std::uint64_t slots_freed_ = 0;
  std::uint64_t next_sequence_;
  std::uint64_t oldest_open_;
  std::optional<std::uint32_t> changes_seen_;
  std::vector<Reader> readers_;
  bool readers_changed_ = false;
  bool only_lossy_readers_ = false;
  bool has_gpu_receiver_ = false;
  bool lossy_reader_is_near_ = false;
  bool spared_newest_ = false;
  bool poisoned_ = false;
};

}  // namespace tensorshm::channel
