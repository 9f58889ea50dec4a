#include "cache/rows.hpp"

#include <limits>

#include "backend/devices.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"

namespace tensorshm::cache {
namespace {

/// From this size on, the copy engine takes a row over the link, which costs a model nothing. A get
/// is waited for, and so goes that way only where it fills the link too.
constexpr std::uint64_t large_row_bytes(Direction direction) {
  return direction == Direction::put ? 256 << 10 : 1 << 20;
}

/// The highest, or -1 for none.
std::int64_t check_indices(Cache::Indices indices) {
  if (indices.empty()) return -1;
  const auto [lowest, highest] = std::ranges::minmax(indices);
  if (lowest < 0 || highest > std::numeric_limits<std::uint32_t>::max())
    fail<InvalidArgument>("index {} is out of range", lowest < 0 ? lowest : highest);
  return highest;
}

void check_distinct(Cache::Indices indices, std::int64_t highest) {
  std::vector<bool> is_taken(highest + 1);
  for (const std::int64_t index : indices) {
    if (is_taken[index])
      fail<InvalidArgument>("index {} is given twice, and a row takes one block", index);
    is_taken[index] = true;
  }
}

}  // namespace

Rows::Rows(Direction direction, std::span<const TensorView> tensors, Cache::Indices indices,
           std::uint64_t block_bytes)
    : direction_(direction), indices_(indices) {
  const std::int64_t last_index = check_indices(indices);
  for (std::size_t i = 0; i < tensors.size(); ++i)
    in_context([i] { return fmt::format("tensor {}", i); }, [&] { add(tensors[i], last_index); });
  if (block_bytes_ != block_bytes) {
    fail<InvalidArgument>(
        "one row of each of the {} tensors adds up to {} bytes, and the cache's blocks have {}",
        tensors.size(), block_bytes_, block_bytes);
  }
  if (direction == Direction::put) return;
  check_distinct(indices, last_index);
  std::vector<const std::byte*> starts;
  for (const Part& part : parts_) starts.push_back(part.data);
  std::ranges::sort(starts);
  if (std::ranges::adjacent_find(starts) != starts.end())
    fail<InvalidArgument>("a tensor is given twice, and a row takes one part of a block");
}

void Rows::add(const TensorView& tensor, std::int64_t last_index) {
  checked_bytes(tensor);
  if (tensor.shape.empty())
    fail<InvalidArgument>("it has no dimension, and its first must count blocks");
  if (last_index >= tensor.shape[0])
    fail<InvalidArgument>("index {} is out of range for its {} rows", last_index, tensor.shape[0]);
  const DimSpan row_shape = DimSpan(tensor.shape).subspan(1);
  const std::uint64_t row_bytes = checked_bytes(row_shape, tensor.dtype);
  if (row_bytes == 0) return;
  Part part{static_cast<std::byte*>(const_cast<void*>(tensor.data)),
            static_cast<std::int64_t>(row_bytes), row_bytes, block_bytes_, tensor.device.is_gpu()};
  if (!tensor.strides.empty()) {
    if (!is_row_major(row_shape, DimSpan(tensor.strides).subspan(1))) {
      fail<InvalidArgument>(
          "its rows are not dense and row-major, with shape {} and strides {}; permute it to the "
          "order in which it lies, or pass its dense parts",
          format_dims(tensor.shape), format_dims(tensor.strides));
    }
    part.stride_bytes = tensor.strides[0] * static_cast<std::int64_t>(element_bytes(tensor.dtype));
  }
  if (direction_ == Direction::get && tensor.shape[0] > 1 &&
      std::cmp_less(std::abs(part.stride_bytes), row_bytes)) {
    fail<InvalidArgument>("its rows overlap, so they cannot be filled; pass a dense tensor");
  }
  if (part.is_on_gpu) {
    Backend* const before = std::exchange(gpu_, &backend_for(tensor.device));
    if (before != nullptr && before != gpu_) {
      fail<InvalidArgument>("it is on {}, and an earlier one on {}; give each GPU keys of its own",
                            to_string(gpu_->device()), to_string(before->device()));
    }
  }
  block_bytes_ = std::min(block_bytes_ + row_bytes, max_memory_bytes);
  if (Part* last = parts_.empty() ? nullptr : &parts_.back();
      last != nullptr && last->data + last->row_bytes == part.data &&
      last->stride_bytes == part.stride_bytes && last->is_on_gpu == part.is_on_gpu) {
    last->row_bytes += row_bytes;
  } else {
    parts_.push_back(part);
  }
}

void Rows::copy(StreamRef stream, const Arena& arena, std::span<const Held::Block> blocks) const {
  const auto is_for_kernel = [&](const Part& part) {
    return part.is_on_gpu &&
           (&arena.device == gpu_ || part.row_bytes < large_row_bytes(direction_));
  };
  for (std::span<const Part> rest = parts_; !rest.empty();) {
    const auto small =
        static_cast<std::size_t>(std::ranges::find_if_not(rest, is_for_kernel) - rest.begin());
    const std::size_t count = std::clamp<std::size_t>(small, 1, Scatter::max_tensors);
    if (small != 0) {
      scatter(stream, arena, rest.first(count), blocks);
    } else {
      const bool needs_gpu = rest[0].is_on_gpu || arena.device.device().is_gpu();
      copy_each(stream, needs_gpu && gpu_ != nullptr ? *gpu_ : arena.device, arena.mapped, rest[0],
                blocks);
    }
    rest = rest.subspan(count);
  }
}

void Rows::copy_each(StreamRef stream, Backend& worker, std::byte* arena, const Part& part,
                     std::span<const Held::Block> blocks) const {
  for (const Held::Block& block : blocks) {
    std::byte* to = arena + block.number * block_bytes_ + part.offset;
    std::byte* from = part.data + indices_[block.position] * part.stride_bytes;
    if (direction_ == Direction::get) std::swap(to, from);
    worker.kernels().copy(stream, to, from, part.row_bytes);
  }
}

void Rows::scatter(StreamRef stream, const Arena& arena, std::span<const Part> parts,
                   std::span<const Held::Block> blocks) const {
  Scatter job{.arena = reinterpret_cast<char*>(arena.on_gpu + parts[0].offset),
              .block_bytes = static_cast<long long>(block_bytes_),
              .to_arena = direction_ == Direction::put};
  for (const Part& part : parts) add_tensor(job, part.data, part.stride_bytes, part.row_bytes);
  for (const Held::Block& block : blocks) {
    if (add_row(job, indices_[block.position], block.number) && &block != &blocks.back()) continue;
    gpu_->kernels().scatter(stream, job, &arena.device == gpu_);
    job.row_count = 0;
  }
}

}  // namespace tensorshm::cache
