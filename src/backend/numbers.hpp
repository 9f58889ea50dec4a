#pragma once

#include "backend/portable.hpp"

// How reductions read and write each type. The half types are converted by hand, so that the host
// and every GPU give the same bits.

namespace tensorshm {

template <class To, class From>
TENSORSHM_SHARED To same_bits(From from) {
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

/// Drops the low bits, and rounds to the nearest, with ties to even.
TENSORSHM_SHARED unsigned round_off(unsigned bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

struct Float16 {
  using Stored = unsigned short;
  using Wide = float;
  using Summed = float;
  static constexpr unsigned bias_gap = (127 - 15) << 23;

  static TENSORSHM_SHARED float widen(Stored half) {
    const unsigned size = half & 0x7FFFU;
    unsigned bits = (size << 13) + (size >= 0x7C00 ? 2 * bias_gap : bias_gap);
    if (size < 0x400) bits = same_bits<unsigned>(static_cast<float>(size) * 0x1p-24F);
    return same_bits<float>(bits | (half & 0x8000U) << 16);
  }

  static TENSORSHM_SHARED Stored narrow(float value) {
    const unsigned size = same_bits<unsigned>(value) & 0x7FFFFFFFU;
    unsigned half = round_off(size - bias_gap, 13);
    // Beside a half, a float's last place is that of the smallest float16, and adding rounds to it.
    if (size < 0x38800000) half = same_bits<unsigned>(same_bits<float>(size) + 0.5F) & 0x7FF;
    if (size >= 0x47800000) half = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    return static_cast<Stored>(half | (same_bits<unsigned>(value) >> 16 & 0x8000));
  }
};

struct BFloat16 {
  using Stored = unsigned short;
  using Wide = float;
  using Summed = float;

  static TENSORSHM_SHARED float widen(Stored half) {
    return same_bits<float>(static_cast<unsigned>(half) << 16);
  }
  static TENSORSHM_SHARED Stored narrow(float value) {
    const auto bits = same_bits<unsigned>(value);
    return static_cast<Stored>((bits & 0x7FFFFFFFU) > 0x7F800000 ? 0x7FC0 : round_off(bits, 16));
  }
};

/// Integers are summed without their sign, so that they wrap around.
template <class T, class Sum = T>
struct Native {
  using Stored = T;
  using Wide = T;
  using Summed = Sum;

  static TENSORSHM_SHARED T widen(T value) { return value; }
  static TENSORSHM_SHARED T narrow(T value) { return value; }
};

}  // namespace tensorshm
