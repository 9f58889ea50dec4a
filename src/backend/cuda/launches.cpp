#include <algorithm>
#include <array>

#include "backend/cuda/device.hpp"
#include "group_kernels_ptx.hpp"
#include "kernels_ptx.hpp"

namespace tensorshm::cuda {

void CudaDevice::copy_strided(StreamRef stream, void* to, const StridedSource& from) {
  std::array<void*, 2> arguments{&to, const_cast<StridedSource*>(&from)};
  launch(stream, kernels_ptx, "copy_strided", from.run_count * (from.run_bytes / from.word_bytes),
         arguments.data());
}

void CudaDevice::signal(StreamRef stream, const Signal& signal) {
  void* argument = const_cast<Signal*>(&signal);
  launch(stream, group_kernels_ptx, "signal_step", 1, &argument);
}

void CudaDevice::transfer(StreamRef stream, const Transfer& job) {
  void* argument = const_cast<Transfer*>(&job);
  launch(stream, group_kernels_ptx, "transfer", job.bytes / job.tensor.word_bytes, &argument);
}

void CudaDevice::launch(StreamRef stream, const char* code, const char* name, long long words,
                        void** arguments) {
  constexpr long long most_blocks = 1 << 16;
  const long long threads = std::clamp(words, 1LL, 256LL);
  const long long blocks = std::clamp((words + threads - 1) / threads, 1LL, most_blocks);
  const Context::Scope scope(context_);
  api_.check(api_.cuLaunchKernel(kernel(code, name), blocks, 1, 1, threads, 1, 1, 0,
                                 static_cast<CUstream>(stream.handle), arguments, nullptr),
             "launch a kernel");
}

CUfunction CudaDevice::kernel(const char* code, const char* name) {
  const std::lock_guard lock(module_mutex_);
  CUfunction& function = kernels_[name];
  if (function != nullptr) return function;
  CUmodule& module = modules_[code];
  if (module == nullptr)
    api_.check(api_.cuModuleLoadData(&module, code), "load tensorshm's kernels");
  api_.check(api_.cuModuleGetFunction(&function, module, name), "find a kernel");
  return function;
}

}  // namespace tensorshm::cuda
