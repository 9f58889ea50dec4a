#include <algorithm>
#include <array>

#include "backend/gpu/device.hpp"

namespace tensorshm::gpu {

void GpuDevice::copy_strided(StreamRef stream, void* to, const StridedSource& from) {
  std::array<void*, 2> arguments{&to, const_cast<StridedSource*>(&from)};
  launch(stream, Kernels::copies, "copy_strided",
         from.run_count * (from.run_bytes / from.word_bytes), arguments.data());
}

void GpuDevice::signal(StreamRef stream, const Signal& signal) {
  void* argument = const_cast<Signal*>(&signal);
  launch(stream, Kernels::groups, "signal_step", 1, &argument);
}

void GpuDevice::transfer(StreamRef stream, const Transfer& job) {
  void* argument = const_cast<Transfer*>(&job);
  launch(stream, Kernels::groups, "transfer", job.bytes / job.tensor.word_bytes, &argument);
}

void GpuDevice::launch(StreamRef stream, Kernels kernels, const char* name, long long words,
                       void** arguments) {
  constexpr long long most_blocks = 1 << 16;
  const long long threads = std::clamp(words, 1LL, 256LL);
  const long long blocks = std::clamp((words + threads - 1) / threads, 1LL, most_blocks);
  const Scope scope(*this);
  calls_.check(calls_.launch(stream, kernel(kernels, name), blocks, threads, arguments),
               "launch a kernel");
}

Calls::Handle GpuDevice::kernel(Kernels kernels, const char* name) {
  const std::lock_guard lock(module_mutex_);
  Calls::Handle& function = kernels_[name];
  if (function != nullptr) return function;
  Calls::Handle& module = modules_[kernels];
  if (module == nullptr) calls_.check(calls_.load(kernels, module), "load tensorshm's kernels");
  calls_.check(calls_.find_kernel(module, name, function), "find a kernel");
  return function;
}

}  // namespace tensorshm::gpu
