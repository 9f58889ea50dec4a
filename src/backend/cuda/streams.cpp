#include "backend/cuda/device.hpp"

namespace tensorshm::cuda {
namespace {

CUstream native(StreamRef stream) { return static_cast<CUstream>(stream.handle); }
CUevent native(EventRef event) { return static_cast<CUevent>(event.handle); }

}  // namespace

void CudaDevice::zero(StreamRef stream, Range range) {
  const Context::Scope scope(context_);
  api_.check(api_.cuMemsetD8Async(address(range.data()), 0, range.size(), native(stream)),
             "zero GPU memory");
}

void CudaDevice::copy(StreamRef stream, void* to, const void* from, std::uint64_t bytes) {
  const Context::Scope scope(context_);
  api_.check(api_.cuMemcpyAsync(address(to), address(from), bytes, native(stream)),
             "copy on the GPU");
}

void CudaDevice::copy_to_peer(StreamRef stream, Backend& peer, void* to, const void* from,
                              std::uint64_t bytes) {
  CUcontext target = dynamic_cast<CudaDevice&>(peer).context_.handle();
  const Context::Scope scope(context_);
  api_.check(api_.cuMemcpyPeerAsync(address(to), target, address(from), context_.handle(), bytes,
                                    native(stream)),
             "copy between GPUs");
}

StreamRef CudaDevice::create_stream() {
  const Context::Scope scope(context_);
  CUstream stream = nullptr;
  api_.check(api_.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "make a stream");
  return {stream};
}

int device_of(const Api& api, StreamRef stream) {
  CUcontext owner = nullptr;
  api.check(api.cuStreamGetCtx(native(stream), &owner), "find a stream's device");
  // Contexts are not compared: a stream of a green or a user-made one is still its device's.
  CUdevice device = 0;
  api.check(api.cuCtxPushCurrent(owner), "enter a stream's context");
  const CUresult result = api.cuCtxGetDevice(&device);
  api.cuCtxPopCurrent(&owner);
  api.check(result, "find a stream's device");
  return device;
}

bool CudaDevice::owns(StreamRef stream) {
  const Context::Scope scope(context_);
  return device_of(api_, stream) == index_;
}

bool CudaDevice::is_capturing(StreamRef stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = api_.cuStreamIsCapturing(native(stream), &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  api_.check(result, "inspect a stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

StreamFacts CudaDevice::inspect(StreamRef stream) {
  const Context::Scope scope(context_);
  // Asking a capturing stream for its id breaks the capture.
  if (is_capturing(stream)) return {~reinterpret_cast<std::uint64_t>(stream.handle), true};
  unsigned long long id = 0;
  api_.check(api_.cuStreamGetId(native(stream), &id), "identify a stream");
  return {id, false};
}

bool CudaDevice::try_record(StreamRef stream, std::uint64_t stream_id, EventRef event) {
  const Context::Scope scope(context_);
  // Each thread has a stream of its own under that one handle.
  if (is_capturing(stream) ||
      (stream.handle == CU_STREAM_PER_THREAD && inspect(stream).id != stream_id))
    return false;
  return api_.cuEventRecord(native(event), native(stream)) == CUDA_SUCCESS;
}

EventRef CudaDevice::create_event() {
  const Context::Scope scope(context_);
  CUevent event = nullptr;
  api_.check(api_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event");
  return {event};
}

void CudaDevice::destroy_event(EventRef event) noexcept {
  if (!context_.inherited()) api_.cuEventDestroy(native(event));
}

void CudaDevice::record(StreamRef stream, EventRef event) {
  const Context::Scope scope(context_);
  api_.check(api_.cuEventRecord(native(event), native(stream)), "mark a stream");
}

void CudaDevice::hold_up(StreamRef stream, EventRef event) {
  const Context::Scope scope(context_);
  api_.check(api_.cuStreamWaitEvent(native(stream), native(event), 0), "order two streams");
}

bool CudaDevice::reached(EventRef event) {
  const Context::Scope scope(context_);
  const CUresult result = api_.cuEventQuery(native(event));
  if (result == CUDA_ERROR_NOT_READY) return false;
  api_.check(result, "wait for the GPU");
  return true;
}

void CudaDevice::attach_flags(Range pages) {
  const Context::Scope scope(context_);
  api_.check(api_.cuMemHostRegister(pages.data(), pages.size(),
                                    CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
             "give the GPU access to shared flags");
}

void CudaDevice::detach_flags(Range pages) noexcept {
  // Left registered, these addresses could never be registered again.
  for (int tries = 0; tries < 3; ++tries) {
    try {
      const Context::Scope scope(context_);
      api_.cuMemHostUnregister(pages.data());
      return;
    } catch (const Error&) {
      // If it persists, the context is dead.
    }
  }
}

void CudaDevice::set_flag(StreamRef stream, std::uint32_t* flag, std::uint32_t value) {
  const Context::Scope scope(context_);
  CUdeviceptr on_device = 0;
  api_.check(api_.cuMemHostGetDevicePointer(&on_device, flag, 0), "find a flag's GPU address");
  api_.check(
      api_.cuStreamWriteValue32(native(stream), on_device, value, CU_STREAM_WRITE_VALUE_DEFAULT),
      "set a flag from a stream");
}

void* CudaDevice::flags_on_device(void* flags) {
  const Context::Scope scope(context_);
  CUdeviceptr on_device = 0;
  api_.check(api_.cuMemHostGetDevicePointer(&on_device, flags, 0), "find a flag's GPU address");
  return reinterpret_cast<void*>(on_device);
}

void CudaDevice::await_flag(StreamRef stream, std::uint32_t* flag) {
  const Context::Scope scope(context_);
  api_.check(api_.cuStreamWaitValue32(native(stream), address(flag), 1, CU_STREAM_WAIT_VALUE_GEQ),
             "make a stream wait for a flag");
}

void CudaDevice::synchronize() {
  const Context::Scope scope(context_);
  api_.check(api_.cuCtxSynchronize(), "wait for the GPU");
}

// Freeing waits for every stream and leaves captures intact. NVIDIA promises only that it may wait,
// so a test on the real GPU holds it to that.
void CudaDevice::drain() {
  const Context::Scope scope(context_);
  CUdeviceptr token = 0;
  if (api_.cuMemAlloc(&token, 256) != CUDA_SUCCESS) return synchronize();  // The GPU is full.
  api_.check(api_.cuMemFree(token), "wait for the GPU");
}

}  // namespace tensorshm::cuda
