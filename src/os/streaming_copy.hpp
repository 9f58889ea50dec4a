#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tensorshm::os {

/// Copies past the caches where it can, for bytes that no processor is about to read.
inline void streaming_copy(std::byte* to, std::span<const std::byte> from) {
#ifdef __SSE2__
  if ((reinterpret_cast<std::uintptr_t>(to) | from.size()) % sizeof(__m128i) == 0) {
    for (std::size_t at = 0; at < from.size(); at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[at])));
    }
    return _mm_sfence();
  }
#endif
  std::memcpy(to, from.data(), from.size());
}

}  // namespace tensorshm::os
