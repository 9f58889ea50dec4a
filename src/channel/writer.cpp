#include "channel/writer.hpp"

#include <fmt/ranges.h>

#include <chrono>

#include "core/text.hpp"
#include "os/prefetch.hpp"

namespace tensorshm::channel {

using protocol::MemberId;
using protocol::MemberState;
using protocol::Role;
using protocol::SlotClaim;

RingWriter::RingWriter(protocol::ChannelControl& control, protocol::ChannelTail* tail,
                       protocol::Ring ring, const protocol::RingInfo& info)
    : control_(control),
      tail_(tail),
      // The daemon and the first release's receivers ring only the channel's bell.
      space_bell_(tail != nullptr && os::EitherBell::is_offered() ? tail->own_bell(info.sender)
                                                                  : control.space),
      ring_(ring),
      info_(info),
      data_(info.region.bytes),
      notes_(ring.notes().size()),
      uses_(info.depth),
      next_sequence_(info.first_sequence),
      oldest_open_(info.first_sequence) {
  for (std::uint32_t slot = info.depth; slot-- > 0;) free_slots_.push_back(slot);
  ring.header().gives_hints.store(tail != nullptr ? 1 : 0);
  ring.header().has_own_bell.store(&space_bell_ != &control.space ? 1 : 0);
}

void RingWriter::refresh_readers() {
  const std::uint32_t changes = control_.changes.load();
  if (changes == changes_seen_) return;
  changes_seen_ = changes;
  readers_changed_ = true;
  readers_.clear();
  has_gpu_receiver_ = false;
  bool lossy = false;
  bool lossless = false;
  control_.for_each_member([&](const MemberState& who) {
    if (who.role == Role::sender || !who.is_present()) return;
    protocol::Ring::RowHeader& row = ring_.row(who.member_id);
    if (row.admitted.load() != who.member_id) {
      row.first_sequence.store(next_sequence_);
      row.admitted.store(who.member_id);
    }
    readers_.push_back({who, row.first_sequence.load()});
    has_gpu_receiver_ |=
        control_.members[protocol::member_index(who.member_id)].uses_gpu.load() != 0;
    (who.role == Role::lossy_receiver ? lossy : lossless) |= who.is_active();
  });
  only_lossy_readers_ = lossy && !lossless;
}

std::optional<RingWriter::Allocation> RingWriter::try_reserve(const Needs& needs, bool patient) {
  spared_newest_ = false;
  refresh_readers();
  if (!std::exchange(readers_changed_, false) && !poisoned_) {
    if (const auto allocation = allocate(needs)) return allocation;
  }
  do {
    std::erase_if(in_flight_, [this](std::uint32_t slot) { return try_free(slot); });
    if (poisoned_) break;
    if (const auto allocation = allocate(needs)) return allocation;
  } while (evict_one(patient));
  return std::nullopt;
}

std::optional<RingWriter::Allocation> RingWriter::allocate(const Needs& needs) {
  if (free_slots_.empty() || used_bytes_ + needs.nbytes > info_.capacity_bytes ||
      !order_has_room()) {
    return std::nullopt;
  }
  const Needs rounded{needs.nbytes, round_up(needs.data_bytes, info_.alignment_bytes),
                      round_up(needs.notes_bytes, 64)};
  const auto data_at = data_.take(rounded.data_bytes);
  if (!data_at) return std::nullopt;
  const auto notes_at = notes_.take(rounded.notes_bytes);
  if (!notes_at) {
    data_.give_back(*data_at, rounded.data_bytes);
    return std::nullopt;
  }
  const std::uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  os::prefetch_to_write(&ring_.slot(slot));
  used_bytes_ += needs.nbytes;
  // Zero is what a flag that was never set holds.
  const protocol::Generation generation =
      std::max<protocol::Generation>(uses_[slot].allocation.generation + 1, 1);
  uses_[slot] = {{slot, generation, *data_at, *notes_at}, rounded, std::nullopt};
  return uses_[slot].allocation;
}

// Lossy receivers can overtake a queue's oldest message, which must stay findable all the same.
bool RingWriter::order_has_room() {
  const std::uint64_t reserved = info_.depth - free_slots_.size() - in_flight_.size();
  const auto fits = [&] { return next_sequence_ + reserved - oldest_open_ < ring_.order_size(); };
  if (info_.broadcast || fits()) return true;
  ring_.seek(oldest_open_);
  return fits();
}

std::uint64_t RingWriter::publish(const Allocation& allocation,
                                  const protocol::Ring::Envelope& envelope) {
  refresh_readers();
  Use& use = uses_[allocation.slot];
  invariant(use.allocation.generation == allocation.generation && !use.sequence,
            "a reserved slot is sent once");
  const std::uint64_t sequence = next_sequence_++;
  use.sequence = sequence;
  protocol::Ring::Slot& slot = ring_.slot(allocation.slot);
  slot.envelope = envelope;
  const bool is_alone = control_.senders_joined.load() < 2;
  slot.sent_at.store(is_alone ? 0 : std::chrono::system_clock::now().time_since_epoch().count());
  slot.nbytes.store(use.needs.nbytes);
  slot.sequence.store(sequence);
  slot.claim.store(SlotClaim{SlotClaim::open, allocation.generation}.word());
  ring_.list(sequence, allocation.slot);
  // After the listing: a receiver counts on hints only once it has seen the crowd and then looked.
  if (tail_ != nullptr && protocol::ChannelTail::is_crowded(control_)) {
    tail_->give_hint(info_.sender);
  }
  lossy_reader_is_near_ |= control_.arrivals.ring();

  // The message is on its way, so what follows costs it no time.
  ring_.header().sent.store(next_sequence_ - info_.first_sequence);
  ring_.header().sent_bytes.store(sent_bytes_ += use.needs.nbytes);
  while (!in_flight_.empty() && try_free(in_flight_.front())) in_flight_.pop_front();
  in_flight_.push_back(allocation.slot);
  space_bell_.ring();  // For this sender's other threads, if nobody is to receive it.
  return sequence;
}

void RingWriter::abandon(const Allocation& allocation) {
  in_flight_.push_back(allocation.slot);
  space_bell_.wake_all();
}

void RingWriter::retire() {
  ring_.header().retired.store(1);
  if (tail_ != nullptr) tail_->give_hint(info_.sender);
  control_.announce_change();
}

bool RingWriter::is_ready(const Use& use) const {
  return ring_.slot(use.allocation.slot).ready.load() == use.allocation.generation;
}

bool RingWriter::all_ready() const {
  return std::ranges::all_of(in_flight_, [this](std::uint32_t slot) {
    return !uses_[slot].sequence || is_ready(uses_[slot]);
  });
}

bool RingWriter::all_flagged() const {
  return std::ranges::all_of(in_flight_, [this](auto slot) { return is_ready(uses_[slot]); });
}

RingWriter::Keep RingWriter::keep_of(const Use& use) {
  if (!is_ready(use)) return Keep::needed;
  if (!use.sequence) return Keep::free;
  const MemberId holder = ring_.claim(use.allocation.slot).holder;
  return info_.broadcast ? keep_in_broadcast(use, holder == SlotClaim::open)
                         : keep_in_queue(use, holder);
}

RingWriter::Keep RingWriter::keep_in_queue(const Use& use, MemberId holder) {
  if (holder == SlotClaim::open) return only_lossy_readers_ ? Keep::wanted_by_lossy : Keep::needed;
  if (holder == SlotClaim::gone) return Keep::free;
  // In this order: a receiver lets go of its messages before it leaves.
  const bool present = control_.state_of(holder).is_present();
  if (ring_.released(holder, use.allocation.slot).load() == use.allocation.generation)
    return Keep::free;
  if (present) return Keep::needed;
  if (info_.region.kind == DeviceKind::cpu || use.needs.data_bytes == 0) return Keep::free;
  poisoned_ = true;
  return Keep::needed;
}

RingWriter::Keep RingWriter::keep_in_broadcast(const Use& use, bool open) const {
  const auto [slot, generation] = std::pair(use.allocation.slot, use.allocation.generation);
  Keep keep = Keep::free;
  for (const auto& [who, first_sequence] : readers_) {
    if (*use.sequence < first_sequence || ring_.released(who.member_id, slot).load() == generation)
      continue;
    const bool awaits_it = who.is_active() && who.role == Role::receiver;
    if (awaits_it || ring_.taken(who.member_id, slot).load() == generation) return Keep::needed;
    if (open && who.is_active()) keep = Keep::wanted_by_lossy;
  }
  return keep;
}

bool RingWriter::try_free(std::uint32_t slot) {
  const Use& use = uses_[slot];
  if (keep_of(use) != Keep::free) return false;
  invariant(free_slots_.size() < info_.depth && use.needs.nbytes <= used_bytes_,
            "a ring's slot is freed once");
  // A receiver that has let go of a message may be spinning for the next.
  lossy_reader_is_near_ |= ring_.claim(slot).holder != SlotClaim::gone;
  if (info_.broadcast && use.sequence) {
    ring_.slot(slot).claim.store(SlotClaim{SlotClaim::gone, use.allocation.generation}.word());
  }
  data_.give_back(use.allocation.data_at, use.needs.data_bytes);
  notes_.give_back(use.allocation.notes_at, use.needs.notes_bytes);
  used_bytes_ -= use.needs.nbytes;
  ++slots_freed_;
  free_slots_.push_back(slot);
  os::prefetch_to_write(&ring_.slot(slot));  // It is the next to be used.
  return true;
}

bool RingWriter::evict_one(bool patient) {
  const auto is_message = [this](std::uint32_t slot) { return uses_[slot].sequence.has_value(); };
  for (auto at = in_flight_.begin(); at != in_flight_.end(); ++at) {
    const Use& use = uses_[*at];
    if (keep_of(use) != Keep::wanted_by_lossy) continue;
    // A sender that runs ahead of its GPU would otherwise take back each message as it becomes
    // ready, and a lossy receiver would never see one.
    const auto successor = std::find_if(std::next(at), in_flight_.end(), is_message);
    if (successor != in_flight_.end() && !is_ready(uses_[*successor])) return false;
    if (successor == in_flight_.end()) {
      spared_newest_ = patient && lossy_reader_is_near_;
      if (spared_newest_) return false;
      lossy_reader_is_near_ = false;
    }
    if (ring_.take_back(*at, use.allocation.generation) && !info_.broadcast)
      control_.dropped.add(1);
    return true;
  }
  return false;
}

bool RingWriter::is_awaited(const Use& use) const {
  if (!use.sequence || !is_ready(use)) return true;
  if (!info_.broadcast) {
    return ring_.claim(use.allocation.slot).holder == SlotClaim::open;
  }
  return std::ranges::any_of(readers_, [&](const Reader& reader) {
    return reader.who.is_active() && reader.who.role == Role::receiver &&
           *use.sequence >= reader.first_sequence &&
           ring_.taken(reader.who.member_id, use.allocation.slot).load() !=
               use.allocation.generation;
  });
}

bool RingWriter::all_received() const {
  return std::ranges::none_of(in_flight_, [this](auto slot) { return is_awaited(uses_[slot]); });
}

bool RingWriter::lacks_a_receiver() const {
  return !info_.broadcast && readers_.empty() && std::ranges::any_of(in_flight_, [this](auto slot) {
    return uses_[slot].sequence && ring_.claim(slot).holder == SlotClaim::open;
  });
}

bool RingWriter::is_fragmented(const Needs& needs) const {
  return !free_slots_.empty() && used_bytes_ + needs.nbytes <= info_.capacity_bytes &&
         round_up(needs.data_bytes, info_.alignment_bytes) <= data_.free_bytes() && all_received();
}

std::string RingWriter::describe_usage() const {
  std::vector<std::string> parts;
  const auto add = [&](std::size_t count, const std::string& state) {
    if (count != 0) parts.push_back(fmt::format("{} {}", count, state));
  };
  const auto count_if = [this](const auto& test) {
    return std::ranges::count_if(in_flight_, [&](std::uint32_t slot) { return test(uses_[slot]); });
  };
  for (const Reader& reader : readers_) {
    const MemberId member_id = reader.who.member_id;
    const std::int32_t pid = control_.members[protocol::member_index(member_id)].pid.load();
    add(count_if([&](const Use& use) { return ring_.holds(member_id, use.allocation.slot); }),
        fmt::format("held by the receiver in process {}", pid));
    if (!info_.broadcast || reader.who.role != Role::receiver || !reader.who.is_active()) continue;
    add(count_if([&](const Use& use) {
          return use.sequence >= reader.first_sequence &&
                 ring_.taken(member_id, use.allocation.slot).load() != use.allocation.generation;
        }),
        fmt::format("not yet received by process {}", pid));
  }
  if (!info_.broadcast) {
    add(count_if([&](const Use& use) {
          const auto claim = ring_.claim(use.allocation.slot);
          return use.sequence && is_ready(use) && claim.holder == SlotClaim::open;
        }),
        readers_.empty() ? "waiting for a receiver to connect" : "not yet received");
  }
  add(count_if([&](const Use& use) { return !is_ready(use); }), "waiting for the sender's stream");
  add(info_.depth - free_slots_.size() - in_flight_.size(), "reserved and not yet sent");
  return fmt::format("{} of {} messages and {} of {} ({} with padding) are in use: {}",
                     info_.depth - free_slots_.size(), info_.depth, format_bytes(used_bytes_),
                     format_bytes(info_.capacity_bytes),
                     format_bytes(info_.region.bytes - data_.free_bytes()), fmt::join(parts, ", "));
}

}  // namespace tensorshm::channel
