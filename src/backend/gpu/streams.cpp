#include "backend/gpu/device.hpp"

namespace tensorshm::gpu {

void GpuDevice::zero(StreamRef stream, Range range) {
  const Scope scope(*this);
  calls_.check(calls_.zero(stream, range), "zero GPU memory");
}

void GpuDevice::copy(StreamRef stream, void* to, const void* from, std::uint64_t bytes) {
  const Scope scope(*this);
  calls_.check(calls_.copy(stream, to, from, bytes), "copy on the GPU");
}

void GpuDevice::copy_to_peer(StreamRef stream, Backend& peer, void* to, const void* from,
                             std::uint64_t bytes) {
  if (peer.device().kind != kind_) {
    throw Unsupported("cannot copy between GPUs of two vendors; go through the host");
  }
  const Scope scope(*this);
  calls_.check(calls_.copy_between(stream, peer.device().index, to, index_, from, bytes),
               "copy between GPUs");
}

StreamRef GpuDevice::create_stream() {
  const Scope scope(*this);
  StreamRef stream;
  calls_.check(calls_.create_stream(stream), "make a stream");
  return stream;
}

bool GpuDevice::owns(StreamRef stream) {
  const Scope scope(*this);
  int index = index_;
  if (number_of_stream(stream) > per_thread_stream) {
    calls_.check(calls_.device_of(stream, index), "find a stream's device");
  }
  return index == index_;
}

bool GpuDevice::is_capturing(StreamRef stream) const {
  bool capturing = false;
  calls_.check(calls_.is_capturing(stream, capturing), "inspect a stream");
  return capturing;
}

StreamFacts GpuDevice::inspect(StreamRef stream) {
  const Scope scope(*this);
  // Asking a capturing stream for its id breaks the capture.
  if (is_capturing(stream)) return {~number_of_stream(stream), true, calls_.capture_id(stream)};
  std::uint64_t id = 0;
  calls_.check(calls_.stream_id(stream, id), "identify a stream");
  return {id, false};
}

bool GpuDevice::try_record(StreamRef stream, std::uint64_t stream_id, EventRef event) {
  const Scope scope(*this);
  // Each thread has a stream of its own under that one handle.
  if (is_capturing(stream) ||
      (number_of_stream(stream) == per_thread_stream && inspect(stream).id != stream_id)) {
    return false;
  }
  return calls_.record(stream, event) == 0;
}

EventRef GpuDevice::create_event() {
  const Scope scope(*this);
  EventRef event;
  calls_.check(calls_.create_event(event), "make an event");
  return event;
}

void GpuDevice::destroy_event(EventRef event) noexcept {
  if (!stamp_.inherited()) calls_.destroy_event(event);
}

void GpuDevice::record(StreamRef stream, EventRef event) {
  const Scope scope(*this);
  calls_.check(calls_.record(stream, event), "mark a stream");
}

void GpuDevice::hold_up(StreamRef stream, EventRef event) {
  const Scope scope(*this);
  calls_.check(calls_.hold_up(stream, event), "order two streams");
}

bool GpuDevice::reached(EventRef event) {
  const Scope scope(*this);
  const Status status = calls_.query(event);
  if (calls_.classify(status) == Fault::not_ready) return false;
  calls_.check(status, "wait for the GPU");
  return true;
}

void GpuDevice::synchronize() {
  const Scope scope(*this);
  calls_.check(calls_.synchronize(), "wait for the GPU");
}

// Freeing waits for every stream and leaves captures intact. NVIDIA promises only that it may wait,
// so a test on the real GPU holds it to that.
void GpuDevice::drain() {
  const Scope scope(*this);
  void* token = nullptr;
  if (calls_.allocate(256, token) != 0) return synchronize();  // The GPU is full.
  calls_.check(calls_.free(token), "wait for the GPU");
}

}  // namespace tensorshm::gpu
