#pragma once

#include "backend/transfer.hpp"
#include "group/call.hpp"
#include "tensorshm/tensor.hpp"

namespace tensorshm::group {

/// A tensor that a collective takes, checked.
struct Operand {
  enum class Use : std::uint8_t { read, write };

  /// Throws InvalidArgument.
  Operand(const TensorView& view, Device device, Use use);

  /// Throws Unsupported or InvalidArgument unless it can be reduced.
  void prepare_reduction();
  /// For one that takes a part of `part_bytes` from each rank.
  void prepare_gathering(std::int64_t part_bytes);

  DType dtype;
  std::int64_t nbytes;
  std::uint64_t elements;
  Transfer job{};
};

}  // namespace tensorshm::group
