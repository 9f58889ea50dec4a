#pragma once

#include <memory>

#include "channel/message_buffer.hpp"
#include "channel/reader.hpp"

namespace tensorshm::channel {

/// What a Message holds. Its end releases the slot.
class Delivery final : public MessageBuffer {
 public:
  Delivery(std::shared_ptr<MappedRing> ring, const RingReader::Taken& taken)
      : MessageBuffer(std::move(ring)), taken_(taken) {}
  ~Delivery() override;

  bool writable() const noexcept override { return !ring_->info().broadcast; }
  void hand_over(Device /*device*/, StreamRef stream) override { note_foreign(stream); }
  const RingReader::Taken& taken() const { return taken_; }

 private:
  friend class ReceiveRing;

  RingReader::Taken taken_;
};

/// One sender's ring, as a receiver has it. Not thread-safe.
class ReceiveRing {
 public:
  ReceiveRing(std::shared_ptr<MappedRing> mapped, std::uint64_t keep_last);

  const std::shared_ptr<MappedRing>& mapped() const { return mapped_; }
  RingReader& reader() { return reader_; }

  /// The message that the reader has just found, or null if another got there first.
  std::shared_ptr<Delivery> take();

 private:
  void unpack(Delivery& delivery);
  void undo_private_writes(std::byte* data) const;

  std::shared_ptr<MappedRing> mapped_;
  RingReader reader_;
  std::shared_ptr<const Manifest> last_table_;
  std::uint32_t last_table_serial_ = 0;
};

}  // namespace tensorshm::channel
