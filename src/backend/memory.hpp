#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "os/fd.hpp"
#include "tensorshm/access.hpp"
#include "tensorshm/device.hpp"

namespace tensorshm {

class Backend;

using Range = std::span<std::byte>;

/// A device's shareable memory. A segment fills a part of a reservation of addresses, and its
/// descriptor keeps it alive in any process.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  /// Segments are multiples of this.
  virtual std::uint64_t granularity_bytes() = 0;
  /// Whether segments can be exported. If not, plain allocations with raw handles stand in.
  virtual bool can_export() = 0;
  /// Whether map() takes segments of `peer`, another device of this kind.
  virtual bool can_reach(Device /*peer*/) { return true; }
  /// The other devices that can reach this one's mappings, and on which this process may have work.
  virtual std::vector<Backend*> peers_in_use() { return {}; }
  /// Throws OutOfMemory if segments of this size in all cannot be had, where create() cannot tell.
  virtual void check_room(std::uint64_t bytes) = 0;
  /// What this process could still allocate, if that can be found out.
  virtual std::optional<std::uint64_t> free_bytes() = 0;

  virtual Range reserve(std::uint64_t bytes) = 0;
  virtual void unreserve(Range range) noexcept = 0;
  /// Makes a segment and maps it for writing. Its content is undefined until Kernels::zero().
  virtual os::Fd create(Range range) = 0;
  virtual void map(Range range, const os::Fd& segment, Access access) = 0;
  /// Lets the device use a whole reservation, once create() or map() has filled it. ROCm refuses
  /// that for some parts of one. Its peers get the same access, as far as the driver allows.
  virtual void grant(Range /*whole*/, Access /*access*/) {}
  /// On the host, turns a range from create() into a published one. Unless `writable`, it can no
  /// longer change the segment. Its addresses stay valid.
  virtual void seal(Range /*range*/, const os::Fd& /*segment*/, bool /*writable*/) {}
  /// Refuses every later writable mapping of the segment, where the system can.
  virtual void freeze(const os::Fd& /*segment*/) {}
  /// Comes before unreserve(). It does not wait for queued work: call Streams::drain() first.
  virtual void unmap(Range /*range*/) noexcept {}
  /// The same for a reservation that is kept.
  virtual void vacate(Range range) noexcept { unmap(range); }
  /// Lets copies run between this device and `range` of the host with no help from the processor.
  /// No copy may span two ranges.
  virtual void pin(Range /*range*/, Access /*access*/) {}
  /// It waits for the whole device.
  virtual void unpin(Range /*range*/) noexcept {}
};

}  // namespace tensorshm
