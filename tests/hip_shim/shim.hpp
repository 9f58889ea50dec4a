#pragma once

// The HIP calls that tensorshm and its tests use, over whichever libcuda.so.1 is found. So the HIP
// back end runs unchanged on the stand-in driver, and on an NVIDIA GPU.
//
// HIP_SHIM_VERSION, such as "6.4", chooses whose conventions it has, and it refuses those of other
// versions. HIP_SHIM_LACKS lists what does not work: "export", "import" (which then gives other
// memory), "stream-writes", "stream-waits" and "uuid".

#include <cuda.h>
#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <string_view>

namespace shim {

/// 604 for version 6.4.
int version();
bool lacks(std::string_view feature);

/// Translates a result, and makes a failure this thread's last error.
hipError_t finish(CUresult result);

CUresult initialise();
CUresult context_of(int device, CUcontext& out);
/// Makes the context of this thread's device current. Choosing a device alone makes none.
CUresult bind();

template <class Call>
hipError_t run(const Call& call) {
  const CUresult result = bind();
  return finish(result != CUDA_SUCCESS ? result : call());
}

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline CUdeviceptr* address_of(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

/// Before version 6 there was no second handle for the default stream, and using it crashed.
inline CUstream native(hipStream_t stream) {
  if (reinterpret_cast<CUstream>(stream) == CU_STREAM_LEGACY && version() < 600) std::abort();
  return reinterpret_cast<CUstream>(stream);
}

}  // namespace shim
