#pragma once

#include <array>
#include <memory>

#include "backend/event.hpp"

namespace tensorshm {

/// Private memory of huge pages, which are several times quicker to pin than the driver's own
/// pinned allocation is to make. A forked child does not get it.
Range allocate_for_pinning(std::uint64_t bytes);

/// What one thread needs to stream bytes through a device: while one small pinned buffer is being
/// filled, the other is on the link. Pinning is slow and unpinning waits for the whole GPU, so
/// staging buffers are kept for the life of the process.
class StagingBuffer {
 public:
  /// Smaller ones spend their time launching copies; larger ones fall out of the caches.
  static constexpr std::uint64_t buffer_bytes = 2 << 20;

  struct GiveBack {
    void operator()(StagingBuffer* staging) const noexcept;
  };
  using Borrowed = std::unique_ptr<StagingBuffer, GiveBack>;

  /// A staging buffer for this thread alone. Wait for a turn's event before writing to its buffer.
  static Borrowed borrow(Backend& backend);

  StreamRef stream() const { return stream_; }
  Range buffer(std::size_t turn) const {
    return memory_.subspan(turn % 2 * buffer_bytes, buffer_bytes);
  }
  /// Marks the last copy that uses the buffer of this turn.
  Event& event(std::size_t turn) { return events_[turn % 2]; }

 private:
  explicit StagingBuffer(Backend& backend);

  Backend& backend_;
  std::array<Event, 2> events_;
  StreamRef stream_;
  Range memory_;
};

}  // namespace tensorshm
