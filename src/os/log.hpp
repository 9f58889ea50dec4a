#pragma once

#include <fmt/format.h>

#include <string_view>

// Off unless TENSORSHM_LOG is set: to "1" for stderr, or to the path of a file to append to.

namespace tensorshm::os {

bool is_logging() noexcept;

/// Writes one line, with the time and the process id, and never fails.
void write_log(std::string_view message) noexcept;

/// `describe` is called only if logging is on.
template <class Describe>
void log(const Describe& describe) {
  if (is_logging()) [[unlikely]] {
    write_log(describe());
  }
}

}  // namespace tensorshm::os
