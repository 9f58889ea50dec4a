#pragma once

#include <span>
#include <string_view>

#include "tensorshm/dtype.hpp"

namespace tensorshm {

enum class NumberKind : std::uint8_t { boolean, unsigned_int, signed_int, floating, complex };

/// What a floating-point type does with its special bit patterns.
enum class Specials : std::uint8_t {
  ieee,
  all_ones_is_nan,
  negative_zero_is_nan,
  none,
};

struct FloatFormat {
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  Specials specials = Specials::ieee;
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;
  std::uint8_t bytes;
  NumberKind kind;
  detail::DTypeCode code;
  std::string_view safetensors;  ///< Empty if the format lacks the type.
  std::string_view npy;          ///< Likewise.
  FloatFormat format{};          ///< Of one value, or of one part of a complex number.
};

std::span<const DTypeInfo> all_dtypes();

/// Throws InvalidArgument for a number that is not in the enum.
const DTypeInfo& info(DType dtype);

/// The type whose `column` is `value`, or null.
template <class T>
const DTypeInfo* find_dtype(T DTypeInfo::* column, const T& value) {
  for (const DTypeInfo& row : all_dtypes()) {
    if (row.*column == value && value != T{}) return &row;
  }
  return nullptr;
}

}  // namespace tensorshm
