#include "core/dtype.hpp"

#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm {
namespace {

constexpr auto make_dtype_table() {
  using enum NumberKind;
  constexpr auto fn = Specials::all_ones_is_nan;
  constexpr auto fnuz = Specials::negative_zero_is_nan;
  constexpr auto finite = Specials::none;
  using D = DType;
  // clang-format off
  return std::to_array<DTypeInfo>({
    {D::boolean,    "bool",       1,  boolean,      {6, 8, 1},   "BOOL", "b1"},
    {D::uint8,      "uint8",      1,  unsigned_int, {1, 8, 1},   "U8",   "u1"},
    {D::uint16,     "uint16",     2,  unsigned_int, {1, 16, 1},  "U16",  "u2"},
    {D::uint32,     "uint32",     4,  unsigned_int, {1, 32, 1},  "U32",  "u4"},
    {D::uint64,     "uint64",     8,  unsigned_int, {1, 64, 1},  "U64",  "u8"},
    {D::int8,       "int8",       1,  signed_int,   {0, 8, 1},   "I8",   "i1"},
    {D::int16,      "int16",      2,  signed_int,   {0, 16, 1},  "I16",  "i2"},
    {D::int32,      "int32",      4,  signed_int,   {0, 32, 1},  "I32",  "i4"},
    {D::int64,      "int64",      8,  signed_int,   {0, 64, 1},  "I64",  "i8"},
    {D::float16,    "float16",    2,  floating,     {2, 16, 1},  "F16",  "f2",  {5, 10, 15}},
    {D::bfloat16,   "bfloat16",   2,  floating,     {4, 16, 1},  "BF16", "",    {8, 7, 127}},
    {D::float32,    "float32",    4,  floating,     {2, 32, 1},  "F32",  "f4",  {8, 23, 127}},
    {D::float64,    "float64",    8,  floating,     {2, 64, 1},  "F64",  "f8",  {11, 52, 1023}},
    {D::complex32,  "complex32",  4,  complex,      {5, 32, 1},  "",     "",    {5, 10, 15}},
    {D::complex64,  "complex64",  8,  complex,      {5, 64, 1},  "C64",  "c8",  {8, 23, 127}},
    {D::complex128, "complex128", 16, complex,      {5, 128, 1}, "",     "c16", {11, 52, 1023}},
    {D::float8_e3m4,        "float8_e3m4",        1, floating, {7, 8, 1},  "",            "", {3, 4, 3}},
    {D::float8_e4m3,        "float8_e4m3",        1, floating, {8, 8, 1},  "",            "", {4, 3, 7}},
    {D::float8_e4m3b11fnuz, "float8_e4m3b11fnuz", 1, floating, {9, 8, 1},  "",            "", {4, 3, 11, fnuz}},
    {D::float8_e4m3fn,      "float8_e4m3fn",      1, floating, {10, 8, 1}, "F8_E4M3",     "", {4, 3, 7, fn}},
    {D::float8_e4m3fnuz,    "float8_e4m3fnuz",    1, floating, {11, 8, 1}, "F8_E4M3FNUZ", "", {4, 3, 8, fnuz}},
    {D::float8_e5m2,        "float8_e5m2",        1, floating, {12, 8, 1}, "F8_E5M2",     "", {5, 2, 15}},
    {D::float8_e5m2fnuz,    "float8_e5m2fnuz",    1, floating, {13, 8, 1}, "F8_E5M2FNUZ", "", {5, 2, 16, fnuz}},
    {D::float8_e8m0fnu,     "float8_e8m0fnu",     1, floating, {14, 8, 1}, "F8_E8M0",     "", {8, 0, 127, fn}},
    {D::float4_e2m1fn_x2,   "float4_e2m1fn_x2",   1, floating, {17, 4, 2}, "F4",          "", {2, 1, 1, finite}},
  });
  // clang-format on
}

constexpr auto dtype_table = make_dtype_table();

}  // namespace

std::span<const DTypeInfo> all_dtypes() { return dtype_table; }

const DTypeInfo& info(DType dtype) {
  const auto row = static_cast<std::size_t>(dtype);
  if (row >= dtype_table.size()) fail<InvalidArgument>("there is no dtype number {}", row);
  return dtype_table[row];
}

std::string_view to_string(DType dtype) { return info(dtype).name; }

std::size_t element_bytes(DType dtype) { return info(dtype).bytes; }

detail::DTypeCode detail::to_code(DType dtype) { return info(dtype).code; }

DType parse_dtype(std::string_view name) {
  if (const DTypeInfo* row = find_dtype(&DTypeInfo::name, name)) return row->dtype;
  std::string known;
  for (const DTypeInfo& row : dtype_table) known += fmt::format(" {}", row.name);
  fail<InvalidArgument>("unknown dtype {}; use one of:{}", quote(name), known);
}

DType detail::from_code(DTypeCode code) {
  if (const DTypeInfo* row = find_dtype(&DTypeInfo::code, code)) return row->dtype;
  fail<Unsupported>(
      "the DLPack dtype with code {}, {} bits and {} lanes is not supported; view it as uint8",
      code.code, code.bits, code.lanes);
}

}  // namespace tensorshm
