#pragma once

#include "backend/portable.hpp"

namespace tensorshm {

/// A strided tensor, seen as equally long runs of adjacent bytes in row-major order.
struct StridedSource {
  static constexpr int max_axes = 32;

  const char* data;
  long long run_bytes;
  long long run_count;
  int word_bytes;  ///< The widest load, up to 16 bytes, to which every run is aligned.
  int axes;
  long long extents[max_axes];       // NOLINT(modernize-avoid-c-arrays)
  long long stride_bytes[max_axes];  // NOLINT(modernize-avoid-c-arrays)
};

TENSORSHM_SHARED const char* run_address(const StridedSource& source, long long run) {
  const char* address = source.data;
  for (int axis = source.axes - 1; axis > 0; --axis) {
    address += run % source.extents[axis] * source.stride_bytes[axis];
    run /= source.extents[axis];
  }
  return address + run * source.stride_bytes[0];
}

}  // namespace tensorshm
