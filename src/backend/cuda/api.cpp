#include "backend/cuda/api.hpp"

#include <dlfcn.h>

#include "core/fail.hpp"

namespace tensorshm::cuda {

Api::Api() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail<Unsupported>("no NVIDIA driver is installed: {}", ::dlerror());
  const auto find =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(::dlsym(library, "cuGetProcAddress_v2"));
  if (find == nullptr) fail<Unsupported>("the NVIDIA driver is older than CUDA 12.0; upgrade it");
  const auto resolve = [find](const char* name, int version) {
    void* address = nullptr;
    find(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (address == nullptr) fail<Unsupported>("the NVIDIA driver lacks {}; upgrade it", name);
    return address;
  };
#define TENSORSHM_RESOLVE(name, version) \
  this->name = reinterpret_cast<PFN_##name##_v##version>(resolve(#name, version));
  TENSORSHM_CUDA_CALLS(TENSORSHM_RESOLVE)
#undef TENSORSHM_RESOLVE
}

}  // namespace tensorshm::cuda
