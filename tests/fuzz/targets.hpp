#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.hpp"
#include "tensorshm/error.hpp"

namespace tensorshm::fuzz {

/// One parser, as libFuzzer and the seeded test both run it.
struct Target {
  const char* name;
  /// Valid inputs.
  std::vector<std::string> (*seeds)();
  /// Parses `input`, and checks what the parser promises about its result.
  void (*parse)(std::string_view input);
};

Target protocol_target();
Target manifest_target();
Target safetensors_target();
Target index_target();
Target npy_target();

inline std::array<Target, 5> all_targets() {
  return {protocol_target(), manifest_target(), safetensors_target(), index_target(), npy_target()};
}

/// Throws what no parser does, so that it ends the run.
inline void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(std::string("a promise is broken: ") + promise);
}

/// Whether `parse` accepts its input. A refusal must have the right type, and be safe to print.
template <class Parse>
bool accepts(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::format && error.code() != ErrorCode::unsupported) throw;
    require(printable(error.what()) == error.what(), "an error's message is plain text");
    return false;
  }
}

}  // namespace tensorshm::fuzz
