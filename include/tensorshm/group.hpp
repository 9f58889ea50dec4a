#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "tensorshm/store.hpp"

namespace tensorshm {

enum class Reduction : std::uint8_t { sum, min, max };

struct GroupOptions {
  int rank = 0;
  int size = 1;
  /// Unset is the current GPU if there is one, else the host. Ranks may share a GPU.
  std::optional<Device> device{};
  /// How long this rank waits for the others: to join, and in each call.
  Seconds timeout{60};
};

namespace detail {
class GroupCore;
}

/// One rank of a group of processes on this host. Every rank makes the same calls in the same
/// order.
///
/// On a GPU, a collective is queued on its stream, after this rank's earlier ones, and its tensors
/// must last until it has run. On CUDA it can be captured in a graph: the caller then orders the
/// replays with other calls, and makes none after close(). On the host, it has finished when it
/// returns.
///
/// A group fails for good when a rank ends, is too late, or makes another call than the rest. Waits
/// then end with undefined results, and every call throws PeerLost, Timeout or Conflict.
///
/// Thread-safe. Copies are the same rank. A normal exit closes it, and so does destroying the last
/// copy, unless a graph may still use it.
class TENSORSHM_API Group {
 public:
  /// Waits for every rank. Throws Conflict if the rank is taken or the size disagrees, and Timeout.
  Group(const Store& store, std::string_view name, const GroupOptions& options);

  /// A zeroed buffer for each rank, by rank, all writable from this rank's device. It waits for the
  /// other ranks. The buffers stay valid after the group.
  std::vector<Tensor> symmetric(const TensorSpec& spec) const;

  /// Later work on `stream` sees what every rank's stream did before its barrier.
  void barrier(StreamRef stream) const;

  /// In place, with the same bits on every rank. Takes float16, bfloat16, float32, float64, int32
  /// and int64; the first two accumulate in float32.
  void all_reduce(StreamRef stream, const TensorView& tensor, Reduction op = Reduction::sum) const;

  /// Fills `out` with each rank's tensor in turn, so it has size() times as many elements.
  void all_gather(StreamRef stream, const TensorView& tensor, const TensorView& out) const;

  void broadcast(StreamRef stream, const TensorView& tensor, int root = 0) const;

  /// Waits for this rank's collectives, or for the whole GPU if any was ever captured, and throws
  /// if the group has failed. Results on a GPU count only once it has returned.
  void check() const;

  /// Waits for this rank's collectives, and leaves. The other ranks can finish theirs. Throws
  /// for a failure that may have spoiled a result and has not been reported.
  void close() const;

  int rank() const noexcept;
  int size() const noexcept;
  Device device() const noexcept;

 private:
  friend class detail::GroupCore;
  std::shared_ptr<detail::GroupCore> core_;
};

}  // namespace tensorshm
