#include "backend/event.hpp"
#include "backend/gpu/device.hpp"
#include "core/fail.hpp"

namespace tensorshm::gpu {
namespace {

class GpuStreams final : public Job<Streams> {
 public:
  using Job::Job;

  StreamRef create() override {
    const Scope scope(gpu_);
    StreamRef stream;
    calls_.check(calls_.create_stream(stream), "make a stream");
    return stream;
  }

  bool owns(StreamRef stream) override {
    const Scope scope(gpu_);
    if (number_of_stream(stream) <= per_thread_stream) return true;
    StreamHome home;
    calls_.check(calls_.home_of(stream, home), "find a stream's device");
    if (home.device != index_) return false;
    if (!home.in_primary_context) check_context(stream);
    return true;
  }

  StreamFacts inspect(StreamRef stream) override {
    const Scope scope(gpu_);
    // Asking a capturing stream for its id breaks the capture.
    if (is_capturing(stream)) return {~number_of_stream(stream), true, calls_.capture_id(stream)};
    std::uint64_t id = 0;
    calls_.check(calls_.stream_id(stream, id), "identify a stream");
    return {id, false};
  }

  EventRef create_event() override {
    const Scope scope(gpu_);
    EventRef event;
    calls_.check(calls_.create_event(event), "make an event");
    return event;
  }

  void destroy_event(EventRef event) noexcept override {
    if (!gpu_.is_inherited()) calls_.destroy_event(event);
  }

  void record(StreamRef stream, EventRef event) override {
    const Scope scope(gpu_);
    calls_.check(calls_.record(stream, event), "mark a stream");
  }

  bool try_record(StreamRef stream, std::uint64_t stream_id, EventRef event) override {
    const Scope scope(gpu_);
    // Each thread has a stream of its own under that one handle.
    if (is_capturing(stream) ||
        (number_of_stream(stream) == per_thread_stream && inspect(stream).id != stream_id)) {
      return false;
    }
    return calls_.record(stream, event) == 0;
  }

  void wait_event(StreamRef stream, EventRef event) override {
    const Scope scope(gpu_);
    calls_.check(calls_.wait_event(stream, event), "order two streams");
  }

  bool reached(EventRef event) override {
    const Scope scope(gpu_);
    const Status status = calls_.query(event);
    if (calls_.classify(status) == Fault::not_ready) return false;
    calls_.check(status, "wait for the GPU");
    return true;
  }

  void synchronize() override {
    const Scope scope(gpu_);
    calls_.check(calls_.synchronize(), "wait for the GPU");
  }

  // Freeing waits for every stream and leaves captures intact. NVIDIA promises only that it may
  // wait, so a test on the real GPU holds it to that.
  void drain() override {
    const Scope scope(gpu_);
    void* token = nullptr;
    if (calls_.allocate(256, token) != 0) return synchronize();  // The GPU is full.
    calls_.check(calls_.free(token), "wait for the GPU");
  }

 private:
  // A green context is a part of the primary one and takes its events, which no other context does.
  void check_context(StreamRef stream) const {
    const Event probe(gpu_.backend());
    const Status status = calls_.record(stream, probe.ref());
    if (calls_.classify(status) != Fault::wrong_context)
      return calls_.check(status, "mark a stream");
    fail<InvalidArgument>(
        "the stream belongs to another context than the primary one of {}, as cuCtxCreate makes; "
        "pass a stream of the primary or of a green context, or synchronise it and pass none",
        to_string(gpu_.device()));
  }

  bool is_capturing(StreamRef stream) const {
    bool capturing = false;
    calls_.check(calls_.is_capturing(stream, capturing), "inspect a stream");
    return capturing;
  }
};

}  // namespace

std::unique_ptr<Streams> make_streams(GpuDevice& gpu) { return std::make_unique<GpuStreams>(gpu); }

}  // namespace tensorshm::gpu
