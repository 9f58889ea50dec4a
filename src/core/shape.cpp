#include "core/shape.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace tensorshm {

std::uint64_t checked_bytes(DimSpan shape, DType dtype) {
  if (shape.size() > max_dimensions) {
    fail<InvalidArgument>("{} dimensions are more than the limit of {}", shape.size(),
                          max_dimensions);
  }
  // Zeros are left out of the product so that the strides of an empty tensor cannot overflow.
  std::uint64_t bytes = element_bytes(dtype);
  bool empty = false;
  for (const std::int64_t extent : shape) {
    if (extent < 0) fail<InvalidArgument>("the shape {} has a negative size", format_dims(shape));
    if (extent == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > max_memory_bytes) {
      fail<InvalidArgument>("the shape {} is too large for any memory", format_dims(shape));
    }
  }
  return empty ? 0 : bytes;
}

std::uint64_t checked_bytes(const TensorView& view) {
  const std::uint64_t bytes = checked_bytes(view.shape, view.dtype);
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    fail<InvalidArgument>("the strides {} do not go with the shape {}", format_dims(view.strides),
                          format_dims(view.shape));
  }
  if (bytes != 0 && view.data == nullptr) fail<InvalidArgument>("the data pointer is null");
  return bytes;
}

std::uint64_t check_spec(const TensorSpec& spec) {
  const std::uint64_t bytes = checked_bytes(spec.shape, spec.dtype);
  if (!spec.strides.empty() &&
      (spec.strides.size() != spec.shape.size() || !is_dense(spec.shape, spec.strides))) {
    fail<InvalidArgument>("the strides {} must fill the shape {} with no gap or overlap",
                          format_dims(spec.strides), format_dims(spec.shape));
  }
  return bytes;
}

std::uint64_t reach_bytes(DimSpan shape, DimSpan strides, DType dtype) {
  if (is_empty(shape)) return 0;
  std::uint64_t elements = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    std::uint64_t reach = 0;
    if (__builtin_mul_overflow(shape[i] - 1, strides[i], &reach) ||
        reach > max_memory_bytes / 1024) {
      fail<InvalidArgument>("the strides {} are too large for any memory", format_dims(strides));
    }
    elements += reach;
  }
  return elements * element_bytes(dtype);
}

Dims row_major_strides(DimSpan shape) {
  Dims strides(shape.size());
  std::int64_t step = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    strides[i] = step;
    step *= std::max<std::int64_t>(shape[i], 1);
  }
  return strides;
}

bool is_row_major(DimSpan shape, DimSpan strides) {
  if (strides.empty() || is_empty(shape)) return true;
  std::int64_t step = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != step) return false;
    step *= shape[i];
  }
  return true;
}

bool is_dense(DimSpan shape, DimSpan strides) {
  if (is_row_major(shape, strides)) return true;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] != 1) axes.emplace_back(strides[i], shape[i]);
  }
  std::ranges::sort(axes);
  std::int64_t step = 1;
  for (const auto& [stride, extent] : axes) {
    if (stride != step) return false;
    step *= extent;
  }
  return true;
}

Dims stored_strides(DimSpan shape, DimSpan strides) {
  if (is_row_major(shape, strides) || !is_dense(shape, strides)) return row_major_strides(shape);
  Dims kept(strides.begin(), strides.end());
  // A dimension of size 1 can carry any stride, and PyTorch aborts on a negative one.
  for (std::int64_t& stride : kept) stride = std::max<std::int64_t>(stride, 1);
  return kept;
}

}  // namespace tensorshm
