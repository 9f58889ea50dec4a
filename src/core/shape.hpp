#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "tensorshm/tensor.hpp"

namespace tensorshm {

using DimSpan = std::span<const std::int64_t>;

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) {
  return (value + step - 1) / step * step;
}

inline bool is_empty(DimSpan shape) { return std::ranges::count(shape, 0) != 0; }

/// The size of a dense tensor. Throws InvalidArgument for a negative or absurd shape.
std::uint64_t checked_bytes(DimSpan shape, DType dtype);

/// Checks the shape, strides and pointer as far as that can be done, and returns the dense size.
std::uint64_t checked_bytes(const TensorView& view);

/// Checks the shape, and that the strides are dense. Returns the size.
std::uint64_t check_spec(const TensorSpec& spec);

/// From the first byte to one past the last. No stride of a dimension longer than 1 is negative.
TENSORSHM_API std::uint64_t reach_bytes(DimSpan shape, DimSpan strides, DType dtype);

Dims row_major_strides(DimSpan shape);

/// In the three functions below, no strides means row-major.
bool is_row_major(DimSpan shape, DimSpan strides);

/// Whether the elements fill a block with no gap or overlap, in any order of the dimensions.
TENSORSHM_API bool is_dense(DimSpan shape, DimSpan strides);

/// The strides that a copy gets: its own if they are dense, else row-major.
Dims stored_strides(DimSpan shape, DimSpan strides);

}  // namespace tensorshm
