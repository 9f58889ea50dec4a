#include "cli/commands/limit_option.hpp"

#include <cmath>
#include <cstdlib>

#include "backend/devices.hpp"
#include "cli/doctor/isolated.hpp"
#include "core/codec.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace tensorshm::cli {
namespace {

std::pair<Device, std::uint64_t> parse_limit(const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) {
    fail<InvalidArgument>("{} is no limit; write DEVICE=SIZE, as in cuda:0=40GiB", quote(text));
  }
  return {parse_device(text.substr(0, equals)), parse_size(text.substr(equals + 1))};
}

}  // namespace

std::uint64_t parse_size(const std::string& text) {
  char* end = nullptr;
  double bytes = std::strtod(text.c_str(), &end);
  std::string unit = end + std::string_view(end).starts_with(' ');
  for (char& letter : unit)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (unit.ends_with('b')) unit.pop_back();
  if (const std::size_t power =
          unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
      power != std::string::npos && (unit.size() == 1 || unit.substr(1) == "i")) {
    bytes *= std::pow(unit.size() == 1 ? 1000 : 1024, power + 1);
    unit.clear();
  }
  if (end == text.c_str() || !unit.empty() || !(bytes >= 0 && bytes <= max_memory_bytes)) {
    fail<InvalidArgument>("{} is no size; write it as in 512MiB, 40GiB or 1.5GB", quote(text));
  }
  return static_cast<std::uint64_t>(bytes);
}

void check_limit(const std::string& text) { parse_limit(text); }

daemon::Limit resolve_limit(const std::string& text) {
  const auto [device, bytes] = parse_limit(text);
  if (!device.is_gpu()) return {device.kind, Id{}, bytes};
  if (device.index == Device::current) return {device.kind, std::nullopt, bytes};
  Isolated lookup([device = device, bytes = bytes] {
    const Backend& gpu = backend_for(device);
    return Encoder::of(daemon::Limit{gpu.device().kind, gpu.uuid(), bytes});
  });
  return in_context(
      [&] { return "cannot apply the limit " + quote(text); },
      [&] {
        return Decoder(lookup.result(os::Deadline(std::chrono::minutes(1)))).take<daemon::Limit>();
      });
}

}  // namespace tensorshm::cli
