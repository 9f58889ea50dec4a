#include "channel/receive_ring.hpp"

#include <sys/mman.h>

#include "channel/plan.hpp"
#include "os/prefetch.hpp"
#include "os/process.hpp"
#include "os/system_error.hpp"
#include "tensorshm/channel.hpp"

namespace tensorshm {
namespace channel {

Delivery::~Delivery() {
  const Member& member = ring_->member();
  if (member.inherited()) return;
  flag_eventually(ring_->ring().released(member.member_id(), taken_.slot), taken_.generation);
}

// A page that this process has written to, or has locked, would hide the message under it.
void ReceiveRing::undo_private_writes(std::byte* data) const {
  constexpr std::uint64_t cheaper_to_ask_bytes = 128 << 10;
  const std::uint64_t bytes =
      round_up(Plan::padded_bytes(*last_table_), mapped_->info().alignment_bytes);
  if (bytes == 0 || (bytes > cheaper_to_ask_bytes && os::has_private_pages({data, bytes}) == false))
    return;
  if (::madvise(data, bytes, MADV_DONTNEED) == 0) return;
  ::munlock(data, bytes);
  if (::madvise(data, bytes, MADV_DONTNEED) != 0) os::throw_errno("refresh a message's pages");
}

ReceiveRing::ReceiveRing(std::shared_ptr<MappedRing> mapped, std::uint64_t keep_last)
    : mapped_(std::move(mapped)),
      reader_(mapped_->member().control(), mapped_->member().tail(), mapped_->ring(),
              mapped_->info(), mapped_->member().member_id(), keep_last) {}

std::shared_ptr<Delivery> ReceiveRing::take() {
  const std::optional<RingReader::Taken> taken = reader_.take();
  if (!taken) return nullptr;
  mapped_->prefetch(mapped_->ring().slot(taken->slot).envelope.data_at, os::prefetch_to_read);
  auto delivery = std::make_shared<Delivery>(mapped_, *taken);
  unpack(*delivery);
  os::prefetch_to_write(&mapped_->ring().released(mapped_->member().member_id(), taken->slot));
  return delivery;
}

void ReceiveRing::unpack(Delivery& delivery) {
  const protocol::Ring& ring = mapped_->ring();
  const protocol::Ring::Envelope envelope = ring.slot(delivery.taken().slot).envelope;
  const std::uint64_t metadata_at = std::uint64_t{envelope.notes_at} + envelope.table_bytes;
  if (metadata_at + envelope.metadata_bytes > ring.notes().size()) {
    fail<FormatError>("a message's description lies outside its ring");
  }
  const auto* notes = reinterpret_cast<const char*>(ring.notes().data());
  if (!last_table_ || envelope.table_serial != last_table_serial_) {
    last_table_ = std::make_shared<Manifest>(
        Manifest::decode({notes + envelope.notes_at, envelope.table_bytes}));
    last_table_serial_ = envelope.table_serial;
  }
  const Range region = mapped_->data().range();
  if (last_table_->summary.regions.size() > 1 || envelope.data_at > region.size() ||
      Plan::padded_bytes(*last_table_) > region.size() - envelope.data_at) {
    fail<FormatError>("a message's tensors lie outside its ring");
  }
  delivery.table_ = last_table_;
  delivery.data_ = region.data() + envelope.data_at;
  if (mapped_->has_private_writes()) undo_private_writes(delivery.data_);
  if (envelope.metadata_bytes != 0) {
    delivery.metadata_ = Decoder({notes + metadata_at, envelope.metadata_bytes}).take<Metadata>();
  }
}

}  // namespace channel

std::uint64_t Message::sequence() const noexcept {
  return static_cast<channel::Delivery&>(contents()).taken().sequence;
}

std::uint64_t Message::dropped() const noexcept {
  return static_cast<channel::Delivery&>(contents()).taken().dropped;
}

void Message::record_stream(StreamRef stream) const {
  static_cast<channel::Delivery&>(contents()).use_on(stream, nullptr);
}

}  // namespace tensorshm
