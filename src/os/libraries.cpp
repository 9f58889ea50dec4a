#include "os/libraries.hpp"

#include <link.h>

#include <ctime>

#include "os/fork.hpp"

namespace tensorshm::os {
namespace {

/// Until `visit` returns true.
template <class Visit>
void visit_libraries(Visit visit) {
  const auto no_fork = block_fork();  // A child would inherit the loader's lock.
  const auto call = [](dl_phdr_info* library, std::size_t /*size*/, void* function) {
    return (*static_cast<Visit*>(function))(*library) ? 1 : 0;
  };
  ::dl_iterate_phdr(call, &visit);
}

}  // namespace

std::string find_loaded_library(std::string_view prefix) {
  std::string found;
  visit_libraries([&](const dl_phdr_info& library) {
    const std::string_view path = library.dlpi_name;
    if (path.substr(path.rfind('/') + 1).starts_with(prefix)) found = path;
    return !found.empty();
  });
  return found;
}

std::uint64_t count_library_loads() {
  std::uint64_t count = 0;
  visit_libraries([&](const dl_phdr_info& first) {
    count = first.dlpi_adds;
    return true;
  });
  return count;
}

std::int64_t coarse_time() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace tensorshm::os
