#include <filesystem>

#include "backend/hip/hip.hpp"
#include "os/libraries.hpp"

namespace tensorshm::hip {
namespace {

bool has_device_open() {
  std::error_code ignored;
  for (std::filesystem::directory_iterator at("/proc/self/fd", ignored), end; at != end;
       at.increment(ignored)) {
    if (std::filesystem::read_symlink(*at, ignored) == device_file) return true;
  }
  return false;
}

}  // namespace

// Every HIP call initialises the runtime, so none can be used to ask.
bool is_in_use() {
  constexpr std::int64_t shortest_start_ns = 50'000'000;
  static std::atomic<bool> loaded{false};
  static std::atomic<bool> in_use{false};
  static std::atomic<std::int64_t> next_look{0};
  static os::LoadWatch loads;
  if (!loaded) loads.on_news([] { loaded = !os::find_loaded_library(runtime_library).empty(); });
  if (loaded && !in_use && os::coarse_time() >= next_look) {
    in_use = has_device_open();
    next_look = os::coarse_time() + shortest_start_ns;
  }
  return in_use;
}

}  // namespace tensorshm::hip
