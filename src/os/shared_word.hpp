#pragma once

#include <atomic>

namespace tensorshm::os {

/// If set, it runs after every write to a SharedWord. Tests stop a participant there.
inline std::atomic<void (*)()> after_shared_write{nullptr};

/// A number in memory that several processes have mapped. It is never constructed: it starts as the
/// zeros of a new memfd.
template <class T>
class SharedWord {
 public:
  static_assert(std::atomic<T>::is_always_lock_free);

  T load() const { return value_.load(); }

  /// Whoever loads this value also sees the writes before it.
  void store(T value) {
    value_.store(value, std::memory_order_release);
    written();
  }

  /// The same, and no later load moves ahead of it: of two parties that each announce and then look
  /// at the other's word, at least one sees the other.
  void announce(T value) {
    value_.store(value);
    written();
  }

  // These are ordered as announce() is.

  bool replace(T expected, T desired) {
    const bool replaced = value_.compare_exchange_strong(expected, desired);
    if (replaced) written();
    return replaced;
  }
  /// Returns the old value.
  T add(T amount) {
    const T value = value_.fetch_add(amount);
    written();
    return value;
  }
  /// Returns the new value.
  T set_bits(T bits) {
    const T value = value_.fetch_or(bits) | bits;
    written();
    return value;
  }

  void clear_bits(T bits) {
    value_.fetch_and(~bits);
    written();
  }

  /// For the kernel and for GPUs.
  T* address() { return reinterpret_cast<T*>(&value_); }

 private:
  static void written() {
    if (const auto hook = after_shared_write.load(std::memory_order_relaxed)) [[unlikely]] {
      hook();
    }
  }

  std::atomic<T> value_;
};

}  // namespace tensorshm::os
