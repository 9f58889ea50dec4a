#include "backend/devices.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "backend/cuda/cuda.hpp"
#include "backend/driver.hpp"
#include "backend/hip/hip.hpp"
#include "backend/host/host.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "os/libraries.hpp"

namespace tensorshm {
namespace {

std::optional<DeviceKind> vendor_in_environment() {
  const char* given = std::getenv("TENSORSHM_GPU");
  const std::string_view name = given != nullptr ? given : "";
  if (name.empty()) return std::nullopt;
  if (name == "cuda" || name == "hip") return parse_device(name).kind;
  fail<InvalidArgument>("TENSORSHM_GPU must be 'cuda' or 'hip', not {}", quote(name));
}

// Only a machine with an AMD GPU pays for loading that runtime, or has the choice to make.
gpu::Driver& choose_driver() {
  if (const auto kind = vendor_in_environment()) return gpu::Driver::of(*kind);
  if (::access(hip::device_file, F_OK) != 0) return gpu::Driver::of(DeviceKind::cuda);
  const bool has_rocm_framework = !os::find_loaded_library(hip::runtime_library).empty();
  try {
    return gpu::Driver::of(has_rocm_framework ? DeviceKind::hip : DeviceKind::cuda);
  } catch (const Unsupported& first) {
    try {
      return gpu::Driver::of(has_rocm_framework ? DeviceKind::cuda : DeviceKind::hip);
    } catch (const Unsupported& second) {
      fail<Unsupported>("{}. As for the other vendor, {}", first.what(), second.what());
    }
  }
}

/// ROCm's frameworks call their device "cuda", so that word stands for this process's own vendor.
gpu::Driver& driver_for(DeviceKind kind) {
  static std::atomic<DeviceKind> own{DeviceKind::cpu};
  if (kind == DeviceKind::hip) return gpu::Driver::of(kind);
  if (own == DeviceKind::cpu) own = choose_driver().kind();
  return gpu::Driver::of(own);
}

}  // namespace

Backend& backend_for(Device device) {
  if (!device.is_gpu()) return host::backend();
  const gpu::Driver& driver = driver_for(device.kind);
  const std::span<Backend* const> gpus = driver.devices();
  const int index = device.index == Device::current ? driver.current_index() : device.index;
  if (index < 0 || static_cast<std::size_t>(index) >= gpus.size()) {
    fail<InvalidArgument>("there is no device {}: this process sees {} GPU{}", to_string(device),
                          gpus.size(), gpus.size() == 1 ? "" : "s");
  }
  return *gpus[index];
}

Backend& backend_or_default(std::optional<Device> device) {
  if (device) return backend_for(*device);
  try {
    return backend_for(Device::cuda());
  } catch (const Unsupported&) {
    return host::backend();
  }
}

Backend& backend_in_use() {
  // A forked child may have been left its parent's context, which it cannot use.
  static std::atomic<std::uint64_t> unusable_in{~std::uint64_t{0}};
  try {
    if ((cuda::has_current_context() || hip::is_in_use()) && unusable_in != os::fork_generation()) {
      return backend_for(Device::cuda());
    }
  } catch (const Error&) {
    unusable_in = os::fork_generation();
  }
  return host::backend();
}

Backend& backend_for(StreamRef stream) {
  try {
    Backend& gpu = backend_for(Device::cuda(driver_for(DeviceKind::cuda).index_of(stream)));
    if (number_of_stream(stream) > per_thread_stream) gpu.streams().owns(stream);
    return gpu;
  } catch (const Unsupported&) {
    return host::backend();
  }
}

Backend& backend_for(const Region& region) {
  if (region.kind == DeviceKind::cpu) return host::backend();
  std::vector<std::string> visible;
  std::string reason;
  try {
    for (Backend* gpu : gpu::Driver::of(region.kind).devices()) {
      if (gpu->uuid() != region.device_uuid) continue;
      gpu->check_own_uuid();
      return *gpu;
    }
    for (const Backend* gpu : gpu::Driver::of(region.kind).devices()) {
      visible.push_back(describe_uuid(region.kind, gpu->uuid()));
    }
    reason = fmt::format("only {}", fmt::join(visible, ", "));
  } catch (const Unsupported& error) {
    reason = fmt::format("none ({})", error.what());
  }
  const Id& uuid = region.device_uuid;
  const std::string spellings = may_be_mig_uuid(uuid)
                                    ? fmt::format(", as {} if it is a MIG instance and else as {}",
                                                  format_mig_uuid(uuid), format_gpu_uuid(uuid))
                                    : "";
  fail<DeviceError>("it is on {}, and this process sees {}; add that GPU to {}_VISIBLE_DEVICES{}",
                    describe_uuid(region.kind, uuid), reason,
                    region.kind == DeviceKind::hip ? "HIP" : "CUDA", spellings);
}

std::string describe_uuid(DeviceKind kind, const Id& uuid) {
  try {
    return gpu::Driver::of(kind).spell(uuid);
  } catch (const Error&) {
    return format_gpu_uuid(uuid);  // There is no driver to ask.
  }
}

std::string describe_device(const Region& region) {
  try {
    return to_string(backend_for(region).device());
  } catch (const DeviceError&) {
    return fmt::format("{}:{}", to_string(Device{region.kind, Device::current}),
                       describe_uuid(region.kind, region.device_uuid));
  }
}

Device device_of(const void* pointer) {
  const gpu::Driver& driver = driver_for(DeviceKind::cuda);
  const std::optional<int> index = driver.index_of(pointer);
  return index ? Device{driver.kind(), *index} : Device::cpu();
}

std::vector<std::string> features_of(Backend& backend) {
  std::vector<std::string> features;
  if (backend.memory().can_export()) features.emplace_back("virtual_memory");
  if (backend.flag_waits() >= FlagWaits::in_side_streams) features.emplace_back("stream_waits");
  if (backend.flag_waits() == FlagWaits::everywhere) features.emplace_back("captured_waits");
  return features;
}

void check_outlives_creator(Backend& backend, std::string_view what, std::string_view remedy) {
  if (backend.memory().can_export()) return;
  fail<Unsupported>(
      "{} cannot export virtual memory, so {} there would end with the process that made it; {}",
      to_string(backend.device()), what, remedy);
}

}  // namespace tensorshm
