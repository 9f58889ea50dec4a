#include "backend/gpu/device.hpp"
#include "backend/gpu/host_flags.hpp"

namespace tensorshm::gpu {

void GpuDevice::attach_flags(Range pages) {
  const Scope scope(*this);
  flag_support();  // Now, so that no message has to wait for it.
  calls_.check(calls_.register_host(pages, true), "give the GPU access to shared flags");
}

// Left registered, these addresses could never be registered again.
void GpuDevice::detach_flags(Range pages) noexcept {
  clean_up([&] {
    calls_.unregister_host(pages.data());
    finish_host_flags(pages);
  });
}

void GpuDevice::set_flag(StreamRef stream, std::uint32_t* flag, std::uint32_t value) {
  const Scope scope(*this);
  if (flag_support() == FlagSupport::nothing) {
    Event mark(*this);
    mark.record(stream);
    return set_from_host(std::move(mark), flag, value);
  }
  void* on_device = nullptr;
  calls_.check(calls_.host_on_device(flag, on_device), "find a flag's GPU address");
  calls_.check(calls_.write_flag(stream, on_device, value), "set a flag from a stream");
}

void* GpuDevice::flags_on_device(void* flags) {
  const Scope scope(*this);
  void* on_device = nullptr;
  calls_.check(calls_.host_on_device(flags, on_device), "find a flag's GPU address");
  return on_device;
}

void GpuDevice::await_flag(StreamRef stream, std::uint32_t* flag) {
  const Scope scope(*this);
  calls_.check(calls_.await_flag(stream, flag), "make a stream wait for a flag");
}

}  // namespace tensorshm::gpu
