#pragma once

#include <hip/hip_runtime_api.h>

#include <compare>
#include <string>

// Each call with its parameters. They are spelled out because the headers overload some of them,
// and the build checks each against those.
#define TENSORSHM_HIP_CALLS(X)                                                              \
  X(hipDeviceCanAccessPeer, int*, int, int)                                                 \
  X(hipDeviceGetPCIBusId, char*, int, int)                                                  \
  X(hipDeviceGetUuid, hipUUID*, hipDevice_t)                                                \
  X(hipDeviceSynchronize, void)                                                             \
  X(hipEventCreateWithFlags, hipEvent_t*, unsigned)                                         \
  X(hipEventDestroy, hipEvent_t)                                                            \
  X(hipEventQuery, hipEvent_t)                                                              \
  X(hipEventRecord, hipEvent_t, hipStream_t)                                                \
  X(hipFree, void*)                                                                         \
  X(hipGetDevice, int*)                                                                     \
  X(hipGetDeviceCount, int*)                                                                \
  X(hipGetLastError, void)                                                                  \
  X(hipHostGetDevicePointer, void**, void*, unsigned)                                       \
  X(hipHostRegister, void*, size_t, unsigned)                                               \
  X(hipHostUnregister, void*)                                                               \
  X(hipIpcCloseMemHandle, void*)                                                            \
  X(hipIpcGetMemHandle, hipIpcMemHandle_t*, void*)                                          \
  X(hipIpcOpenMemHandle, void**, hipIpcMemHandle_t, unsigned)                               \
  X(hipMalloc, void**, size_t)                                                              \
  X(hipMemGetAddressRange, hipDeviceptr_t*, size_t*, hipDeviceptr_t)                        \
  X(hipMemGetInfo, size_t*, size_t*)                                                        \
  X(hipMemcpyAsync, void*, const void*, size_t, hipMemcpyKind, hipStream_t)                 \
  X(hipMemcpyPeerAsync, void*, int, const void*, int, size_t, hipStream_t)                  \
  X(hipMemsetD8Async, hipDeviceptr_t, unsigned char, size_t, hipStream_t)                   \
  X(hipModuleGetFunction, hipFunction_t*, hipModule_t, const char*)                         \
  X(hipModuleLaunchKernel, hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, hipStream_t, void**, void**)                                        \
  X(hipModuleLoadData, hipModule_t*, const void*)                                           \
  X(hipPointerGetAttribute, void*, hipPointer_attribute, hipDeviceptr_t)                    \
  X(hipPointerGetAttributes, hipPointerAttribute_t*, const void*)                           \
  X(hipRuntimeGetVersion, int*)                                                             \
  X(hipSetDevice, int)                                                                      \
  X(hipStreamCreateWithFlags, hipStream_t*, unsigned)                                       \
  X(hipStreamIsCapturing, hipStream_t, hipStreamCaptureStatus*)                             \
  X(hipStreamWaitEvent, hipStream_t, hipEvent_t, unsigned)                                  \
  X(hipThreadExchangeStreamCaptureMode, hipStreamCaptureMode*)

// There is a fallback for each of these. One that a runtime lacks says that it is not supported.
#define TENSORSHM_OPTIONAL_HIP_CALLS(X)                                                    \
  X(hipMemAddressFree, void*, size_t)                                                      \
  X(hipMemAddressReserve, void**, size_t, size_t, void*, unsigned long long)               \
  X(hipMemCreate, hipMemGenericAllocationHandle_t*, size_t, const hipMemAllocationProp*,   \
    unsigned long long)                                                                    \
  X(hipMemExportToShareableHandle, void*, hipMemGenericAllocationHandle_t,                 \
    hipMemAllocationHandleType, unsigned long long)                                        \
  X(hipMemGetAllocationGranularity, size_t*, const hipMemAllocationProp*,                  \
    hipMemAllocationGranularity_flags)                                                     \
  X(hipMemImportFromShareableHandle, hipMemGenericAllocationHandle_t*, void*,              \
    hipMemAllocationHandleType)                                                            \
  X(hipMemMap, void*, size_t, size_t, hipMemGenericAllocationHandle_t, unsigned long long) \
  X(hipMemRelease, hipMemGenericAllocationHandle_t)                                        \
  X(hipMemSetAccess, void*, size_t, const hipMemAccessDesc*, size_t)                       \
  X(hipMemUnmap, void*, size_t)                                                            \
  X(hipStreamWaitValue32, hipStream_t, void*, uint32_t, unsigned, uint32_t)                \
  X(hipStreamWriteValue32, hipStream_t, void*, uint32_t, unsigned)

namespace tensorshm::hip {

struct Version {
  int major = 0;
  int minor = 0;
  friend auto operator<=>(const Version&, const Version&) = default;
};

/// The runtime's entry points: from the copy that the process has loaded, else from the system's.
struct Api {
  /// Throws Unsupported if the runtime is missing, has no GPU, or has a version that is unknown.
  Api();

  std::string describe(int status) const;

  void* library = nullptr;
  std::string path;
  Version version;
  int device_count = 0;

  int (*hipGetStreamDeviceId)(hipStream_t) = nullptr;
  /// May be null. Later headers deprecate it, and offer nothing in its place.
  hipError_t (*hipDevicePrimaryCtxGetState)(hipDevice_t, unsigned*, int*) = nullptr;
  const char* (*hipGetErrorName)(hipError_t) = nullptr;
  const char* (*hipGetErrorString)(hipError_t) = nullptr;
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define TENSORSHM_DECLARE(name, ...) hipError_t (*name)(__VA_ARGS__) = nullptr;
  TENSORSHM_HIP_CALLS(TENSORSHM_DECLARE)
  TENSORSHM_OPTIONAL_HIP_CALLS(TENSORSHM_DECLARE)
#undef TENSORSHM_DECLARE
};

}  // namespace tensorshm::hip
