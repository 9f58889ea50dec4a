#include <dlfcn.h>

#include "backend/cuda/api.hpp"
#include "backend/cuda/cuda.hpp"
#include "os/libraries.hpp"

namespace tensorshm::cuda {

bool has_current_context() {
  static std::atomic<PFN_cuCtxGetCurrent_v4000> get_current{nullptr};
  static os::LoadWatch loads;
  if (get_current.load() == nullptr) {
    loads.on_news([] {
      if (void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)) {
        get_current =
            reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(::dlsym(library, "cuCtxGetCurrent"));
      }
    });
  }
  const auto get = get_current.load();
  CUcontext context = nullptr;
  return get != nullptr && get(&context) == CUDA_SUCCESS && context != nullptr;
}

}  // namespace tensorshm::cuda
