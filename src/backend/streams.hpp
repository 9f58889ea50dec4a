#pragma once

#include <cstdint>

#include "tensorshm/device.hpp"

namespace tensorshm {

struct EventRef {
  void* handle = nullptr;
};

/// Both vendors give these handles to the default stream, beside zero, and to each thread's own.
inline constexpr std::uintptr_t legacy_stream = 1;
inline constexpr std::uintptr_t per_thread_stream = 2;

inline std::uintptr_t number_of_stream(StreamRef stream) {
  return reinterpret_cast<std::uintptr_t>(stream.handle);
}

inline bool is_default(StreamRef stream) { return number_of_stream(stream) <= legacy_stream; }

struct StreamFacts {
  /// Unlike a handle, it is never given to another stream. During a capture it is another.
  std::uint64_t id = 0;
  /// Whether using the stream would touch a graph capture.
  bool capturing = false;
  /// The same for all streams of one capture. Zero where the driver does not tell.
  std::uint64_t capture = 0;
};

/// How a device's work is ordered. The host has no streams, so all its events are reached.
class Streams {
 public:
  Streams() = default;
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  virtual ~Streams() = default;

  /// A stream that does not wait for the default stream, and is never destroyed.
  virtual StreamRef create() = 0;
  /// Whether work for this device can be queued on `stream`. Throws InvalidArgument for one that
  /// is the device's, but in a context where that cannot be done.
  virtual bool owns(StreamRef stream) = 0;
  virtual StreamFacts inspect(StreamRef stream) = 0;

  virtual EventRef create_event() = 0;
  virtual void destroy_event(EventRef event) noexcept = 0;
  virtual void record(StreamRef stream, EventRef event) = 0;
  /// False if that would touch a graph capture, or the handle now stands for another stream.
  virtual bool try_record(StreamRef stream, std::uint64_t stream_id, EventRef event) = 0;
  /// Makes later work on `stream` wait for the event's last record.
  virtual void wait_event(StreamRef stream, EventRef event) = 0;
  virtual bool reached(EventRef event) = 0;

  /// Waits for all of the device's work. This breaks a graph capture in any thread.
  virtual void synchronize() = 0;
  /// The same without breaking captures, though other threads' launches wait meanwhile.
  virtual void drain() = 0;
};

}  // namespace tensorshm
