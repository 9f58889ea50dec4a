#pragma once

// For code that both the host compiler and the kernel compilers read. Those have no standard
// headers.

#if defined(__CUDACC__) || defined(__HIPCC__) || defined(__HIPCC_RTC__)
#define TENSORSHM_SHARED __device__ inline
#define TENSORSHM_IN_KERNEL
#else
#define TENSORSHM_SHARED inline
#endif

namespace tensorshm {

/// For words that other processes read and write. A GPU orders them only at a fence.
template <class T>
TENSORSHM_SHARED T load_shared(const T& word) {
#ifdef TENSORSHM_IN_KERNEL
  return static_cast<const volatile T&>(word);
#else
  return __atomic_load_n(&word, __ATOMIC_SEQ_CST);
#endif
}

template <class T>
TENSORSHM_SHARED void store_shared(T& word, T value) {
#ifdef TENSORSHM_IN_KERNEL
  static_cast<volatile T&>(word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
#endif
}

TENSORSHM_SHARED void fence_shared() {
#ifdef TENSORSHM_IN_KERNEL
  __threadfence_system();
#endif
}

}  // namespace tensorshm
