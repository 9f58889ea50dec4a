#pragma once

#include <utility>

#include "backend/backend.hpp"

namespace tensorshm {

/// Owns an event: a mark in a stream.
class Event {
 public:
  explicit Event(Backend& backend)
      : streams_(&backend.streams()), event_(streams_->create_event()) {}
  Event(Event&& other) noexcept
      : streams_(std::exchange(other.streams_, nullptr)), event_(other.event_) {}
  Event& operator=(Event other) noexcept {
    std::swap(streams_, other.streams_);
    std::swap(event_, other.event_);
    return *this;
  }
  ~Event() {
    if (streams_ != nullptr) streams_->destroy_event(event_);
  }

  void record(StreamRef stream) { streams_->record(stream, event_); }
  bool try_record(StreamRef stream, std::uint64_t stream_id) {
    return streams_->try_record(stream, stream_id, event_);
  }
  void wait_event(StreamRef stream) const { streams_->wait_event(stream, event_); }
  EventRef ref() const { return event_; }
  /// True before the first record too.
  bool reached() const { return streams_->reached(event_); }
  /// Polls, so that Ctrl-C can end it.
  void wait() const;

 private:
  Streams* streams_;
  EventRef event_;
};

/// Waits for the work that is queued on `stream` by now. It may be any GPU's. A default stream is
/// `device`'s, and for the host an empty one is none.
TENSORSHM_API void wait_for_stream(Device device, StreamRef stream);

}  // namespace tensorshm
