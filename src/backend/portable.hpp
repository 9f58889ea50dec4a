#pragma once

// For code that both the host compiler and the kernel compilers read. Those have no standard
// headers.

#if defined(__CUDACC__) || defined(__HIPCC__) || defined(__HIPCC_RTC__)
#define TENSORSHM_SHARED __device__ inline
#define TENSORSHM_IN_KERNEL
#define TENSORSHM_PRAGMA(words) _Pragma(#words)
#define TENSORSHM_UNROLL(count) TENSORSHM_PRAGMA(unroll(count))
#else
#define TENSORSHM_SHARED inline
#define TENSORSHM_UNROLL(count)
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

/// Gives the earlier value, and orders nothing.
template <class T>
TENSORSHM_SHARED T add_atomically(T& word, T value) {
#ifdef TENSORSHM_IN_KERNEL
  return atomicAdd(&word, value);
#else
  return __atomic_fetch_add(&word, value, __ATOMIC_RELAXED);
#endif
}

/// The upper 64 bits of the product.
TENSORSHM_SHARED unsigned long long high_product(unsigned long long left,
                                                 unsigned long long right) {
#ifdef TENSORSHM_IN_KERNEL
  return __umul64hi(left, right);
#else
  return static_cast<unsigned long long>(static_cast<__uint128_t>(left) * right >> 64);
#endif
}

TENSORSHM_SHARED void fence_shared() {
#ifdef TENSORSHM_IN_KERNEL
  __threadfence_system();
#endif
}

}  // namespace tensorshm
