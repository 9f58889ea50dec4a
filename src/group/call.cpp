#include "group/call.hpp"

#include <fmt/format.h>

namespace tensorshm::group {

std::uint64_t Call::pack() const {
  return elements << 16 | static_cast<std::uint64_t>(root) << 10 |
         static_cast<std::uint64_t>(dtype) << 3 | static_cast<std::uint64_t>(kind);
}

Call Call::unpack(std::uint64_t word) {
  return {static_cast<Kind>(word & 0x7), static_cast<DType>(word >> 3 & 0x7F),
          word >> 16 & max_elements, static_cast<int>(word >> 10 & 0x3F)};
}

std::string Call::describe() const {
  const std::string operand = fmt::format("{} {}", elements, to_string(dtype));
  switch (kind) {
    case Kind::symmetric:
      return "symmetric";
    case Kind::barrier:
      return "barrier";
    case Kind::sum:
      return "all_reduce(sum) of " + operand;
    case Kind::min:
      return "all_reduce(min) of " + operand;
    case Kind::max:
      return "all_reduce(max) of " + operand;
    case Kind::all_gather:
      return "all_gather of " + operand;
    default:
      return fmt::format("broadcast of {} from rank {}", operand, root);
  }
}

}  // namespace tensorshm::group
