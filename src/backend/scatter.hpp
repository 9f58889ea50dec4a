#pragma once

#include "backend/portable.hpp"

namespace tensorshm {

/// Copies between blocks of an arena and rows of many tensors, in one launch. It travels as that
/// launch's argument, which has room for 4 KiB, so nothing has to be kept until it has run.
///
/// A block is one row of each tensor, end to end. The work is cut into units, each a part of a row.
struct Scatter {
  using Cell = unsigned long long;
  static constexpr int cell_count = 500;
  static constexpr int cells_for_tensor = 3;
  static constexpr int max_tensors = 128;
  static constexpr unsigned unit_bytes = 4096;

  struct Unit {
    char* to;
    const char* from;
    unsigned bytes;
  };

  char* arena = nullptr;  ///< Where the first of these tensors' rows starts in block 0.
  long long block_bytes = 0;
  int tensor_count = 0;
  int row_count = 0;
  bool to_arena = false;
  /// For each tensor its address, its stride, and the units and the bytes of a block up to its end.
  /// Then for each row its index and its block.
  Cell cells[cell_count]{};  // NOLINT(modernize-avoid-c-arrays)
};

TENSORSHM_SHARED unsigned high_half(Scatter::Cell cell) {
  return static_cast<unsigned>(cell >> 32);
}
TENSORSHM_SHARED unsigned low_half(Scatter::Cell cell) { return static_cast<unsigned>(cell); }

/// The units and the bytes of a block that come before that tensor's.
TENSORSHM_SHARED Scatter::Cell start_of(const Scatter& job, int tensor) {
  return tensor == 0 ? 0 : job.cells[tensor * Scatter::cells_for_tensor - 1];
}

TENSORSHM_SHARED unsigned unit_count(const Scatter& job) {
  return high_half(start_of(job, job.tensor_count)) * job.row_count;
}

TENSORSHM_SHARED Scatter::Unit unit_of(const Scatter& job, unsigned number) {
  const unsigned in_a_block = high_half(start_of(job, job.tensor_count));
  const Scatter::Cell row =
      job.cells[job.tensor_count * Scatter::cells_for_tensor + number / in_a_block];
  const unsigned unit = number % in_a_block;
  int tensor = 0;
  for (int after = job.tensor_count; after - tensor > 1;) {
    const int middle = (tensor + after) / 2;
    const bool is_behind = high_half(start_of(job, middle)) <= unit;
    tensor = is_behind ? middle : tensor;
    after = is_behind ? after : middle;
  }
  const int first_cell = tensor * Scatter::cells_for_tensor;
  const unsigned into_row = (unit - high_half(start_of(job, tensor))) * Scatter::unit_bytes;
  const unsigned into_block = low_half(start_of(job, tensor)) + into_row;
  const unsigned left = low_half(start_of(job, tensor + 1)) - into_block;
  // A negative stride wraps around to the right address.
  char* const in_tensor = reinterpret_cast<char*>(
      job.cells[first_cell] + job.cells[first_cell + 1] * high_half(row) + into_row);
  char* const in_arena = job.arena + job.block_bytes * low_half(row) + into_block;
  return {job.to_arena ? in_arena : in_tensor, job.to_arena ? in_tensor : in_arena,
          left < Scatter::unit_bytes ? left : Scatter::unit_bytes};
}

#ifndef TENSORSHM_IN_KERNEL

/// All tensors come before the first row. A row has at least one byte.
inline void add_tensor(Scatter& job, const void* data, long long stride_bytes, unsigned row_bytes) {
  const Scatter::Cell units = (row_bytes + Scatter::unit_bytes - 1) / Scatter::unit_bytes;
  const int first_cell = job.tensor_count * Scatter::cells_for_tensor;
  job.cells[first_cell] = reinterpret_cast<Scatter::Cell>(data);
  job.cells[first_cell + 1] = stride_bytes;
  job.cells[first_cell + 2] = start_of(job, job.tensor_count) + (units << 32 | row_bytes);
  ++job.tensor_count;
}

/// False if that was the last for which it has room.
inline bool add_row(Scatter& job, unsigned index, unsigned block) {
  const int cell = job.tensor_count * Scatter::cells_for_tensor + job.row_count++;
  job.cells[cell] = Scatter::Cell{index} << 32 | block;
  return cell + 1 < Scatter::cell_count;
}

#endif

}  // namespace tensorshm
