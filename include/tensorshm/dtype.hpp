#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "tensorshm/error.hpp"

namespace tensorshm {

/// Manifests store these numbers, so new types go at the end.
enum class DType : std::uint8_t {
  boolean,
  uint8,
  uint16,
  uint32,
  uint64,
  int8,
  int16,
  int32,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  complex32,
  complex64,
  complex128,
  float8_e3m4,
  float8_e4m3,
  float8_e4m3b11fnuz,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float4_e2m1fn_x2,  ///< One element is a byte that holds two values, the first in its low bits.
};

/// The name that PyTorch and NumPy use: "bool", "float32", "float8_e4m3fn".
TENSORSHM_API std::string_view to_string(DType dtype);

/// Throws InvalidArgument for an unknown name.
TENSORSHM_API DType parse_dtype(std::string_view name);

TENSORSHM_API std::size_t element_bytes(DType dtype);

namespace detail {

/// A dtype as DLPack's `DLDataType` spells it.
struct DTypeCode {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  friend bool operator==(DTypeCode, DTypeCode) = default;
};

TENSORSHM_API DTypeCode to_code(DType dtype);

/// Throws Unsupported for a type that is not in DType.
TENSORSHM_API DType from_code(DTypeCode code);

}  // namespace detail
}  // namespace tensorshm
