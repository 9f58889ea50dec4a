#pragma once

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

inline void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

/// Zeroed memory that children share.
template <class T>
T& shared() {
  void* memory =
      ::mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "no shared memory");
  return *static_cast<T*>(memory);
}

/// Runs each side in a child of its own, so that the caller never initialises a GPU.
inline void in_two_processes(const std::function<void(bool is_first)>& side) {
  for (const bool is_first : {true, false}) {
    if (::fork() != 0) continue;
    ::alarm(120);
    try {
      side(is_first);
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      ::_exit(1);
    }
    ::_exit(0);
  }
  bool succeeded = true;
  for (int status = 0; ::wait(&status) > 0;) succeeded &= status == 0;
  require(succeeded, "a side failed");
}

/// Prints `name` with the median and the 99th percentile.
inline void report(const std::string& name, std::vector<double> times) {
  std::ranges::sort(times);
  std::cout << name << ' ' << times[times.size() / 2] << ' ' << times[times.size() * 99 / 100]
            << std::endl;  // NOLINT(performance-avoid-endl): the child ends without flushing.
}

/// Times `samples` groups of `steps` calls of `step(number)`, after a tenth as many for warming up.
/// If `name` is not empty, reports the time of one call, in ns.
template <class Step>
void measure(const std::string& name, unsigned samples, unsigned steps, const Step& step) {
  std::vector<double> times;
  unsigned number = 0;
  auto start = std::chrono::steady_clock::now();
  for (unsigned sample = 0; sample < samples + samples / 10; ++sample) {
    for (unsigned i = 0; i < steps; ++i) step(++number);
    const auto now = std::chrono::steady_clock::now();
    if (sample >= samples / 10) {
      times.push_back(std::chrono::duration<double, std::nano>(now - start).count() / steps);
    }
    start = now;
  }
  if (!name.empty()) report(name, times);
}

}  // namespace bench
