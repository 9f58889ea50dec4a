#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/signal.hpp"
#include "backend/transfer.hpp"
#include "core/layout.hpp"
#include "os/fd.hpp"
#include "tensorshm/store.hpp"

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

/// A plain allocation, and its raw IPC handle.
struct RawAllocation {
  RawHandle handle{};
  std::span<std::byte> range{};
  /// Tells it from a later allocation at the same address.
  std::uint64_t id = 0;
};

/// Where work can be made to wait for a flag.
enum class FlagWaits : std::uint8_t { none, in_side_streams, everywhere };

/// The memory and the streams of one device. Back ends live as long as the process. Any thread may
/// call anything, and finds its current device and its graph captures as they were.
///
/// The host has no streams: its work is done when the call returns.
class Backend {
 public:
  using Range = std::span<std::byte>;

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Device device() const = 0;
  virtual Id uuid() const = 0;
  /// Segments are multiples of this.
  virtual std::uint64_t granularity_bytes() = 0;
  Placement placement() { return {device().kind, uuid(), granularity_bytes()}; }

  // Memory. A segment fills a part of a reservation; its descriptor keeps it alive anywhere.

  /// Whether segments can be exported. If not, plain allocations with raw handles stand in.
  virtual bool exports_memory() = 0;
  /// Throws OutOfMemory if segments of this size in all cannot be had, where create() cannot tell.
  virtual void check_room(std::uint64_t /*bytes*/) {}
  virtual Range reserve(std::uint64_t bytes) = 0;
  virtual void unreserve(Range range) noexcept = 0;
  /// Makes a segment and maps it for writing. Its content is undefined until zero().
  virtual os::Fd create(Range range) = 0;
  virtual void map(Range range, const os::Fd& segment, Access access) = 0;
  /// Lets the device use a whole reservation, once create() or map() has filled it. ROCm refuses
  /// that for some parts of one.
  virtual void grant(Range /*whole*/, Access /*access*/) {}
  /// On the host, turns a range from create() into a published one. Unless `writable`, it can no
  /// longer change the segment. Its addresses stay valid.
  virtual void seal(Range /*range*/, const os::Fd& /*segment*/, bool /*writable*/) {}
  /// Refuses every later writable mapping of the segment, where the system can.
  virtual void freeze(const os::Fd& /*segment*/) {}
  /// Does not wait for queued work: drain() first.
  virtual void unmap(Range range) noexcept = 0;
  /// The same for a reservation that is kept.
  virtual void vacate(Range range) noexcept { unmap(range); }
  /// Lets copies run between this device and `range` of the host at full speed, for good.
  virtual void pin(Range range) = 0;

  /// Whether map() takes segments of `peer`, another device of this kind.
  virtual bool can_reach(Backend& peer) = 0;

  // Raw handles, a second and weaker kind of segment: the memory ends with its exporter.

  virtual RawAllocation allocate_raw(std::uint64_t bytes) = 0;
  /// Waits for the whole GPU.
  virtual void free_raw(Range range) noexcept = 0;
  /// Throws Unsupported, naming the allocator, if the memory has no such handle.
  virtual RawAllocation export_raw(const void* pointer) = 0;
  /// With peer access, if the memory is on another GPU.
  virtual Range open_raw(const RawHandle& handle) = 0;
  virtual void close_raw(Range range) noexcept = 0;

  // Work, in stream order.

  /// Zeroes a range from create() that nothing has written to.
  virtual void zero(StreamRef stream, Range range) = 0;
  /// Each side is this device or the host.
  virtual void copy(StreamRef stream, void* to, const void* from, std::uint64_t bytes) = 0;
  /// From this device to another of its kind.
  virtual void copy_to_peer(StreamRef stream, Backend& peer, void* to, const void* from,
                            std::uint64_t bytes) = 0;
  /// Within this device. `to` is aligned to 16 bytes.
  virtual void copy_strided(StreamRef stream, void* to, const StridedSource& from) = 0;
  /// The two kernels of groups.
  virtual void signal(StreamRef stream, const Signal& signal) = 0;
  virtual void transfer(StreamRef stream, const Transfer& job) = 0;

  // Ordering.

  /// A stream that does not wait for the default stream, and is never destroyed.
  virtual StreamRef create_stream() = 0;
  /// Whether work for this device can be queued on `stream`.
  virtual bool owns(StreamRef stream) = 0;
  virtual StreamFacts inspect(StreamRef stream) = 0;
  virtual EventRef create_event() = 0;
  virtual void destroy_event(EventRef event) noexcept = 0;
  virtual void record(StreamRef stream, EventRef event) = 0;
  /// False if that would touch a graph capture, or the handle now stands for another stream.
  virtual bool try_record(StreamRef stream, std::uint64_t stream_id, EventRef event) = 0;
  /// Makes later work on `stream` wait for the event's last record.
  virtual void hold_up(StreamRef stream, EventRef event) = 0;
  virtual bool reached(EventRef event) = 0;

  // Flags: words of host memory that a stream sets, and that any process can watch.

  /// Lets every GPU of this kind set flags in `pages`.
  virtual void attach_flags(Range pages) = 0;
  /// Waits for the whole GPU.
  virtual void detach_flags(Range pages) noexcept = 0;
  /// After all earlier work on `stream`, whose writes are visible to whoever sees the flag.
  virtual void set_flag(StreamRef stream, std::uint32_t* flag, std::uint32_t value) = 0;
  /// The address at which this device's work reaches attached memory.
  virtual void* flags_on_device(void* flags) = 0;
  virtual FlagWaits flag_waits() = 0;
  /// Where it can: makes later work on `stream` wait until the flag, at such an address, is not
  /// zero. Many driver calls block while a stream waits, so only groups do it, with a watchdog.
  virtual void await_flag(StreamRef stream, std::uint32_t* flag) = 0;

  /// Waits for all of the device's work. This breaks a graph capture in any thread.
  virtual void synchronize() = 0;
  /// The same without breaking captures, though other threads' launches wait meanwhile.
  virtual void drain() = 0;
};

}  // namespace tensorshm
