#pragma once

#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "os/fork.hpp"

namespace tensorshm::os {

/// Has a normal exit call `Handler`, which must bear being called twice. Handlers run last to
/// first, so call this again once a GPU is in use, to come before the driver's own.
template <void (*Handler)()>
void run_at_exit(bool uses_gpu) {
  static std::array<std::atomic<bool>, 2> registered{};
  std::atomic<bool>& done = registered[uses_gpu ? 1 : 0];
  if (!done.load(std::memory_order_relaxed) && !done.exchange(true)) std::atexit(Handler);
}

/// For destructors.
template <class T>
void close_quietly(T& open) noexcept {
  try {
    open.close();
  } catch (...) {
    // A close that fails has told the peers, and there is nobody else to tell.
  }
}

/// Closes, on a normal exit, those of this process's objects that are still there.
template <class T>
class ClosedAtExit {
 public:
  static void add(const std::shared_ptr<T>& object, bool uses_gpu) {
    arm(uses_gpu);
    ClosedAtExit& self = process_wide<ClosedAtExit>();
    const std::lock_guard lock(self.mutex_);
    if (self.objects_.size() == self.objects_.capacity()) {
      std::erase_if(self.objects_, [](const auto& weak) { return weak.expired(); });
      self.objects_.reserve(2 * self.objects_.size());
    }
    self.objects_.push_back(object);
  }

  /// For one that comes to use a GPU later.
  static void arm(bool uses_gpu) { run_at_exit<close_all>(uses_gpu); }

 private:
  static void close_all() {
    ClosedAtExit& self = process_wide<ClosedAtExit>();
    std::unique_lock lock(self.mutex_);
    const auto objects = std::exchange(self.objects_, {});
    lock.unlock();
    for (const auto& weak : objects) {
      if (const auto object = weak.lock()) close_quietly(*object);
    }
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<T>> objects_;
};

}  // namespace tensorshm::os
