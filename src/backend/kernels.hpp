#pragma once

#include "backend/batch.hpp"
#include "backend/delta.hpp"
#include "backend/memory.hpp"
#include "backend/scatter.hpp"
#include "backend/signal.hpp"
#include "backend/transfer.hpp"

namespace tensorshm {

/// The work that a device does, in stream order. The host's is done when the call returns.
class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

  /// Zeroes a range from Memory::create() that nothing has written to.
  virtual void zero(StreamRef stream, Range range) = 0;
  /// Each side is this device or the host.
  virtual void copy(StreamRef stream, void* to, const void* from, std::uint64_t bytes) = 0;
  /// Within this device, with few calls of the driver. Each `to` is aligned to 16 bytes.
  virtual void copy_batch(StreamRef stream, std::span<const Copy> copies) = 0;
  /// From this device to another of its kind.
  virtual void copy_to_peer(StreamRef stream, Device peer, void* to, const void* from,
                            std::uint64_t bytes) = 0;
  /// Within this device. `to` is aligned to 16 bytes.
  virtual void copy_strided(StreamRef stream, void* to, const StridedSource& from) = 0;
  /// The tensors are this device's. An arena that is elsewhere takes few of its processors.
  virtual void scatter(StreamRef stream, const Scatter& job, bool is_arena_here) = 0;
  /// The two kernels of groups.
  virtual void signal(StreamRef stream, const Signal& signal) = 0;
  virtual void transfer(StreamRef stream, const Transfer& job) = 0;
  /// On the host, several threads may work on different tiles of the same arrays.
  virtual void delta(StreamRef stream, const Delta& job) = 0;
};

}  // namespace tensorshm
