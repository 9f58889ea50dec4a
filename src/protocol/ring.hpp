#pragma once

#include <cstdint>
#include <span>
#include <tuple>

#include "core/manifest.hpp"
#include "protocol/channel_control.hpp"

// The shared memory through which one sender's messages pass, apart from their tensors' bytes.
//
// A message has a slot for as long as anybody needs it, so messages can be dropped in any order.
// Each use of a slot has a new generation, and a flag counts as set only when it holds that
// generation. So flags are never reset, and each has a single writer, which may be a GPU.

namespace tensorshm::protocol {

inline constexpr std::uint32_t max_depth = 4096;
/// For one message's table of tensors and its metadata, as they are encoded.
inline constexpr std::uint64_t max_notes_bytes = 16 << 20;

using Generation = std::uint32_t;
using Flag = os::SharedWord<Generation>;

/// What never changes about a ring.
struct RingInfo {
  Id id{};
  MemberId sender = 0;
  bool broadcast = false;
  std::uint32_t depth = 0;
  std::uint64_t capacity_bytes = 0;
  /// Messages start at multiples of this in the region.
  std::uint64_t alignment_bytes = 0;
  std::uint64_t first_sequence = 0;
  Region region{};  ///< Empty while the sender has sent no tensor.

  static auto fields(auto& self) {
    return std::tie(self.id, self.sender, self.broadcast, self.depth, self.capacity_bytes,
                    self.alignment_bytes, self.first_sequence, self.region);
  }
};

/// Whose a slot's message is.
struct SlotClaim {
  static constexpr MemberId open = 0;
  static constexpr MemberId gone = 1;  ///< It can no longer be taken.

  MemberId holder = open;
  Generation generation = 0;

  std::uint64_t word() const { return std::uint64_t{generation} << 32 | holder; }
  static SlotClaim of(std::uint64_t word) {
    return {static_cast<MemberId>(word), static_cast<Generation>(word >> 32)};
  }
};

/// A view of a ring. It owns nothing.
class Ring {
 public:
  struct Header {  // NOLINT(clang-analyzer-optin.performance.Padding)
    /// The sender has moved on to another ring.
    os::SharedWord<std::uint32_t> retired;
    /// One more than the sequence of the first message that a dead sender left unfinished, or zero.
    os::SharedWord<std::uint64_t> cut;
    /// What the sender does with the channel's tail. It sets these before anybody has the ring.
    os::SharedWord<std::uint32_t> gives_hints;
    os::SharedWord<std::uint32_t> has_own_bell;
    alignas(64) os::SharedWord<std::uint64_t> sent;
    os::SharedWord<std::uint64_t> sent_bytes;
  };

  /// Where a message's parts are. Only who has taken the message may read it.
  struct Envelope {
    std::uint64_t data_at = 0;
    /// Equal for equal tables in one ring, so that a receiver decodes each once.
    std::uint32_t table_serial = 0;
    std::uint32_t notes_at = 0;
    std::uint32_t table_bytes = 0;
    std::uint32_t metadata_bytes = 0;
  };

  struct alignas(64) Slot {
    os::SharedWord<std::uint64_t> claim;
    os::SharedWord<std::uint64_t> sequence;
    os::SharedWord<std::uint64_t> nbytes;
    /// The time of day, by which a receiver chooses among senders. Zero until two have joined.
    os::SharedWord<std::int64_t> sent_at;
    Flag ready;
    Envelope envelope;
  };
  static_assert(sizeof(Slot) == 64);

  /// The start of a member slot's row. The flags `taken` and `released` of each slot follow it.
  struct RowHeader {  // NOLINT(clang-analyzer-optin.performance.Padding)
    /// The sender sets these when it first sees the receiver.
    os::SharedWord<MemberId> admitted;
    os::SharedWord<std::uint64_t> first_sequence;
    /// How far a broadcast receiver has come, for listings.
    alignas(64) os::SharedWord<std::uint64_t> next_sequence;
  };

  struct Probe {
    enum class State : std::uint8_t { absent, passed, pending, ready };
    State state = State::absent;
    std::uint32_t slot = 0;
    Generation generation = 0;
    /// After `passed`, the first sequence that may not have.
    std::uint64_t next = 0;
  };

  /// Most of it is never touched, and so takes no memory. Throws FormatError for a bad depth.
  static std::uint64_t size_bytes(std::uint32_t depth);

  /// Throws FormatError if `memory` is too small.
  Ring(std::span<std::byte> memory, std::uint32_t depth);

  std::uint32_t depth() const { return depth_; }
  Header& header() const { return *reinterpret_cast<Header*>(base_); }
  Slot& slot(std::uint32_t index) const { return slots_[index]; }
  SlotClaim claim(std::uint32_t index) const { return SlotClaim::of(slots_[index].claim.load()); }
  /// Marks a message as gone. False if somebody has taken it, or done this, first.
  bool take_back(std::uint32_t index, Generation generation) const {
    return slots_[index].claim.replace(SlotClaim{SlotClaim::open, generation}.word(),
                                       SlotClaim{SlotClaim::gone, generation}.word());
  }
  RowHeader& row(MemberId receiver) const {
    return *reinterpret_cast<RowHeader*>(row_at(receiver));
  }
  Flag& taken(MemberId receiver, std::uint32_t slot) const {
    return reinterpret_cast<Flag*>(row_at(receiver) + sizeof(RowHeader))[slot];
  }
  Flag& released(MemberId receiver, std::uint32_t slot) const {
    return taken(receiver, released_offset_ + slot);
  }
  std::span<std::byte> notes() const { return notes_; }

  /// The whole pages in which a sender's flags lie, and those of a receiver's.
  std::span<std::byte> sender_pages() const { return {base_, rows_}; }
  std::span<std::byte> receiver_pages(MemberId receiver) const {
    return {row_at(receiver), row_bytes_};
  }

  /// A message can be found by its sequence until this many more have been listed.
  std::uint64_t order_size() const { return order_mask_ + 1; }
  /// Makes the message visible.
  void list(std::uint64_t sequence, std::uint32_t slot) const {
    order_[sequence & order_mask_].announce((sequence + 1) << slot_bits | slot);
  }
  Probe probe(std::uint64_t sequence) const;
  /// Moves `sequence` on to the first message that has not passed, and probes that.
  Probe seek(std::uint64_t& sequence) const;

  /// Whether the receiver has taken the slot's message, and not let go of it.
  bool holds(MemberId receiver, std::uint32_t slot) const;

 private:
  static constexpr int slot_bits = 12;
  static_assert(max_depth <= 1 << slot_bits);

  std::byte* row_at(MemberId receiver) const { return rows_ + member_index(receiver) * row_bytes_; }

  std::byte* base_;
  std::uint32_t depth_;
  std::uint32_t released_offset_ = 0;
  os::SharedWord<std::uint64_t>* order_ = nullptr;
  std::uint64_t order_mask_ = 0;
  Slot* slots_ = nullptr;
  std::byte* rows_ = nullptr;
  std::uint64_t row_bytes_ = 0;
  std::span<std::byte> notes_;
};

}  // namespace tensorshm::protocol
