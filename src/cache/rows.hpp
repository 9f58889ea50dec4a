#pragma once

#include <algorithm>
#include <vector>

#include "backend/backend.hpp"
#include "cache/blocks.hpp"
#include "tensorshm/cache.hpp"

namespace tensorshm::cache {

/// The rows that one put or get names, and the copy between them and the arena.
class Rows {
 public:
  /// Throws InvalidArgument unless they make whole blocks. `indices` must outlive it.
  Rows(Direction direction, std::span<const TensorView> tensors, Cache::Indices indices,
       std::uint64_t block_bytes);

  /// Null if all tensors are on the host.
  Backend* gpu() const { return gpu_; }
  bool has_host_rows() const { return !std::ranges::all_of(parts_, &Part::is_on_gpu); }

  /// The arena as the host's processor has it, and as the GPU that does the work.
  struct Arena {
    Backend& device;
    std::byte* mapped;
    std::byte* on_gpu;
  };
  /// Copies between parts of the host at once, and queues the rest.
  void copy(StreamRef stream, const Arena& arena, std::span<const Held::Block> blocks) const;

 private:
  /// Tensors whose rows adjoin, as the layers of one block may, are one part.
  struct Part {
    std::byte* data = nullptr;
    std::int64_t stride_bytes = 0;
    std::uint64_t row_bytes = 0;
    std::uint64_t offset = 0;  ///< In a block.
    bool is_on_gpu = false;
  };

  void add(const TensorView& tensor, std::int64_t last_index);
  void copy_each(StreamRef stream, Backend& worker, std::byte* arena, const Part& part,
                 std::span<const Held::Block> blocks) const;
  void scatter(StreamRef stream, const Arena& arena, std::span<const Part> parts,
               std::span<const Held::Block> blocks) const;

  Direction direction_;
  Cache::Indices indices_;
  std::uint64_t block_bytes_ = 0;
  std::vector<Part> parts_;
  Backend* gpu_ = nullptr;
};

}  // namespace tensorshm::cache
