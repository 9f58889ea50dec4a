#include "core/id.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace tensorshm {

std::string format_gpu_uuid(const Id& uuid) {
  // AMD's are text already.
  const auto is_text = [](std::uint8_t it) {
    return it == 0 || std::isxdigit(it) != 0 || it == ':' || it == '.';
  };
  if (uuid[0] != 0 && std::ranges::all_of(uuid, is_text)) {
    return "GPU-" + std::string(uuid.begin(), std::ranges::find(uuid, 0));
  }
  std::string text = "GPU";
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", uuid[i]);
  }
  return text;
}

std::string format_mig_uuid(const Id& uuid) { return format_gpu_uuid(uuid).replace(0, 3, "MIG"); }

bool may_be_mig_uuid(const Id& uuid) { return uuid[6] >> 4U == 5 && uuid[8] >> 6U == 2; }

}  // namespace tensorshm
