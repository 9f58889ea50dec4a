#include "shim.hpp"

using namespace shim;

hipError_t hipStreamCreateWithFlags(hipStream_t* out, unsigned flags) {
  return run([&] { return cuStreamCreate(reinterpret_cast<CUstream*>(out), flags); });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return run([&] { return cuStreamSynchronize(native(stream)); });
}

// AMD's waits for the stream's work.
hipError_t hipStreamDestroy(hipStream_t stream) {
  const hipError_t status = hipStreamSynchronize(stream);
  return status != hipSuccess ? status : finish(cuStreamDestroy(native(stream)));
}

hipError_t hipStreamQuery(hipStream_t stream) {
  return run([&] { return cuStreamQuery(native(stream)); });
}

int hipGetStreamDeviceId(hipStream_t stream) {
  CUcontext context = nullptr;
  if (cuStreamGetCtx(native(stream), &context) != CUDA_SUCCESS ||
      cuCtxPushCurrent(context) != CUDA_SUCCESS)
    return -1;
  CUdevice device = -1;
  cuCtxGetDevice(&device);
  cuCtxPopCurrent(&context);
  return device;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* out) {
  return run([&] {
    return cuStreamIsCapturing(native(stream), reinterpret_cast<CUstreamCaptureStatus*>(out));
  });
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return run(
      [&] { return cuStreamBeginCapture(native(stream), static_cast<CUstreamCaptureMode>(mode)); });
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* out) {
  return run([&] { return cuStreamEndCapture(native(stream), reinterpret_cast<CUgraph*>(out)); });
}

hipError_t hipEventCreateWithFlags(hipEvent_t* out, unsigned flags) {
  return run([&] { return cuEventCreate(reinterpret_cast<CUevent*>(out), flags); });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return finish(cuEventDestroy(reinterpret_cast<CUevent>(event)));
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return run([&] { return cuEventRecord(reinterpret_cast<CUevent>(event), native(stream)); });
}

hipError_t hipEventQuery(hipEvent_t event) {
  return run([&] { return cuEventQuery(reinterpret_cast<CUevent>(event)); });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  return run(
      [&] { return cuStreamWaitEvent(native(stream), reinterpret_cast<CUevent>(event), flags); });
}

hipError_t hipStreamWriteValue32(hipStream_t stream, void* flag, uint32_t value, unsigned) {
  if (lacks("stream-writes")) return finish(CUDA_ERROR_NOT_SUPPORTED);
  return run([&] { return cuStreamWriteValue32(native(stream), address(flag), value, 0); });
}

// A runtime that needs signal memory for it says "invalid value".
hipError_t hipStreamWaitValue32(hipStream_t stream, void* flag, uint32_t value, unsigned flags,
                                uint32_t mask) {
  if (lacks("stream-waits") || flags != hipStreamWaitValueGte || mask != ~0U)
    return finish(CUDA_ERROR_INVALID_VALUE);
  return run([&] {
    return cuStreamWaitValue32(native(stream), address(flag), value, CU_STREAM_WAIT_VALUE_GEQ);
  });
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void* argument) {
  return run([&] { return cuLaunchHostFunc(native(stream), function, argument); });
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  if (kind != hipMemcpyDefault) return finish(CUDA_ERROR_NOT_SUPPORTED);
  return run([&] { return cuMemcpyAsync(address(to), address(from), bytes, native(stream)); });
}

// Between peers, AMD's is an ordinary copy, for which the stream's GPU needs access to both sides.
hipError_t hipMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                              size_t bytes, hipStream_t stream) {
  return run([&] {
    int are_peers = 0;
    if (const CUresult result = cuDeviceCanAccessPeer(&are_peers, from_device, to_device))
      return result;
    if (are_peers != 0) return cuMemcpyAsync(address(to), address(from), bytes, native(stream));
    CUcontext target = nullptr;
    CUcontext source = nullptr;
    if (const CUresult result = context_of(to_device, target)) return result;
    if (const CUresult result = context_of(from_device, source)) return result;
    return cuMemcpyPeerAsync(address(to), target, address(from), source, bytes, native(stream));
  });
}

hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes,
                            hipStream_t stream) {
  return run([&] { return cuMemsetD8Async(address(to), value, bytes, native(stream)); });
}
