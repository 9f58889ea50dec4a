#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

// Each call with the version of its signature. None is above 12000, the oldest supported driver.
#define TENSORSHM_CUDA_CALLS(X)            \
  X(cuCtxGetCurrent, 4000)                 \
  X(cuCtxGetDevice, 2000)                  \
  X(cuCtxPopCurrent, 4000)                 \
  X(cuCtxPushCurrent, 4000)                \
  X(cuCtxSynchronize, 2000)                \
  X(cuDeviceCanAccessPeer, 4000)           \
  X(cuDeviceGetAttribute, 2000)            \
  X(cuDeviceGetCount, 2000)                \
  X(cuDeviceGetName, 2000)                 \
  X(cuDeviceGetUuid, 11040)                \
  X(cuDevicePrimaryCtxGetState, 7000)      \
  X(cuDevicePrimaryCtxRetain, 7000)        \
  X(cuEventCreate, 2000)                   \
  X(cuEventDestroy, 4000)                  \
  X(cuEventQuery, 2000)                    \
  X(cuEventRecord, 2000)                   \
  X(cuGetErrorName, 6000)                  \
  X(cuGetErrorString, 6000)                \
  X(cuInit, 2000)                          \
  X(cuIpcCloseMemHandle, 4010)             \
  X(cuIpcGetMemHandle, 4010)               \
  X(cuIpcOpenMemHandle, 11000)             \
  X(cuLaunchKernel, 4000)                  \
  X(cuMemAddressFree, 10020)               \
  X(cuMemAddressReserve, 10020)            \
  X(cuMemAlloc, 3020)                      \
  X(cuMemCreate, 10020)                    \
  X(cuMemExportToShareableHandle, 10020)   \
  X(cuMemFree, 3020)                       \
  X(cuMemGetAddressRange, 3020)            \
  X(cuMemGetAllocationGranularity, 10020)  \
  X(cuMemGetInfo, 3020)                    \
  X(cuMemHostGetDevicePointer, 3020)       \
  X(cuMemHostRegister, 6050)               \
  X(cuMemHostUnregister, 4000)             \
  X(cuMemImportFromShareableHandle, 10020) \
  X(cuMemMap, 10020)                       \
  X(cuMemRelease, 10020)                   \
  X(cuMemSetAccess, 10020)                 \
  X(cuMemUnmap, 10020)                     \
  X(cuMemcpyAsync, 4000)                   \
  X(cuMemcpyPeerAsync, 4000)               \
  X(cuMemsetD8Async, 3020)                 \
  X(cuModuleGetFunction, 2000)             \
  X(cuModuleLoadData, 2000)                \
  X(cuPointerGetAttributes, 7000)          \
  X(cuStreamCreate, 2000)                  \
  X(cuStreamGetCaptureInfo, 11030)         \
  X(cuStreamGetCtx, 9020)                  \
  X(cuStreamGetId, 12000)                  \
  X(cuStreamIsCapturing, 10000)            \
  X(cuStreamWaitEvent, 3020)               \
  X(cuStreamWaitValue32, 11070)            \
  X(cuStreamWriteValue32, 11070)           \
  X(cuThreadExchangeStreamCaptureMode, 10010)

namespace tensorshm::cuda {

/// The driver's entry points, from libcuda.so.1 at run time.
struct Api {
  /// Throws Unsupported if the driver is missing or too old.
  Api();

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define TENSORSHM_DECLARE(name, version) PFN_##name##_v##version name = nullptr;
  TENSORSHM_CUDA_CALLS(TENSORSHM_DECLARE)
#undef TENSORSHM_DECLARE
};

}  // namespace tensorshm::cuda
