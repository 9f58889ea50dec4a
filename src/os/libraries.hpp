#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

namespace tensorshm::os {

/// The path of a loaded library whose file name starts with `prefix`, or empty.
std::string find_loaded_library(std::string_view prefix);

/// How many libraries this process has ever loaded.
std::uint64_t count_library_loads();

/// Nanoseconds on a clock that is very cheap to read, and moves every few milliseconds.
std::int64_t coarse_time();

/// Looking for a library that is not loaded takes longer than sending a message. This has it done
/// only if some have been loaded, and once in a tick of the clock: starting a GPU takes far longer.
class LoadWatch {
 public:
  template <class Look>
  void on_news(const Look& look) {
    const std::int64_t tick = coarse_time();
    if (last_tick_ == tick) return;
    const std::uint64_t count = count_library_loads();
    if (count != last_count_) look();
    last_count_ = count;
    last_tick_ = tick;
  }

 private:
  std::atomic<std::int64_t> last_tick_{0};
  std::atomic<std::uint64_t> last_count_{0};
};

}  // namespace tensorshm::os
