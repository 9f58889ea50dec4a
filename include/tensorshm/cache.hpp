#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "tensorshm/store.hpp"

namespace tensorshm {

struct CacheOptions {
  std::uint64_t block_bytes = 0;
  /// It holds as many whole blocks as fit. Unset takes a cache as it is, or throws NotFound.
  std::optional<std::uint64_t> capacity_bytes{};
  Device device = Device::cpu();
};

/// For all processes together, since the cache was made.
struct CacheStats {
  std::uint64_t blocks = 0;
  std::uint64_t capacity_blocks = 0;
  /// Keys that match() or get() found. A block that is matched and then read counts once.
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t evictions = 0;
};

namespace detail {
class CacheCore;
struct TransferState;
}  // namespace detail

/// A put or a get that has been queued. It goes on if this is destroyed. Thread-safe.
class TENSORSHM_API CacheTransfer {
 public:
  /// How many blocks it stores or fills. That is known at once.
  std::size_t count() const noexcept;
  /// These two throw DeviceError if the GPU has failed, and wait() throws Timeout.
  bool ready() const;
  void wait(Seconds timeout = forever) const;

 private:
  friend class detail::CacheCore;
  explicit CacheTransfer(std::shared_ptr<detail::TransferState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::TransferState> state_;
};

/// Blocks of one size under keys of 1 to 64 bytes, which the processes of a host read and write
/// directly. A full cache evicts the least recently used blocks, and of one call's the last first.
///
/// The block of `keys[i]` is row `indices[i]` of every tensor. Rows are row-major and at any
/// stride, and one of each tensor adds up to a block. Tensors are on the host or on one GPU. Where
/// a GPU takes part, the copy is queued on `stream`, and the tensors must last until it has run.
/// Otherwise it has finished when the call returns. Bad input throws InvalidArgument, and changes
/// nothing.
///
/// Thread-safe. Copies are the same member. A normal exit waits for its transfers. Calls throw
/// Closed in a forked child, and once the name has been removed.
class TENSORSHM_API Cache {
 public:
  using Keys = std::span<const std::string_view>;
  using Indices = std::span<const std::int64_t>;

  /// The first caller makes it. Throws Conflict if it has other options, and OutOfMemory.
  Cache(const Store& store, std::string_view name, const CacheOptions& options);

  /// How many of the leading keys are present.
  std::size_t match(Keys keys) const;

  /// Stores the blocks that are not present, as far as there is room. Each is visible once whole.
  CacheTransfer put(StreamRef stream, Keys keys, std::span<const TensorView> tensors,
                    Indices indices) const;

  /// Fills the rows of the leading keys that are present.
  CacheTransfer get(StreamRef stream, Keys keys, std::span<const TensorView> tensors,
                    Indices indices) const;

  CacheStats stats() const;

  /// Drops every block, those that are still being written too.
  void clear() const;

  /// Waits for this member's transfers, and leaves. The blocks stay.
  void close() const;

  Device device() const noexcept;

 private:
  friend class detail::CacheCore;
  std::shared_ptr<detail::CacheCore> core_;
};

}  // namespace tensorshm
