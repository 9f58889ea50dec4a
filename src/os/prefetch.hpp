#pragma once

// A line that another core has touched takes 50 to 150 ns to come, and each atomic operation waits
// for the stores before it. These hints let such misses overlap. They never fault.

namespace tensorshm::os {

inline void prefetch_to_read(const void* address) { __builtin_prefetch(address); }

inline void prefetch_to_write(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw (%0)" : : "r"(address));  // The builtin needs -mprfchw to emit it.
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace tensorshm::os
