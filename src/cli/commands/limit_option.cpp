#include "cli/commands/limit_option.hpp"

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
