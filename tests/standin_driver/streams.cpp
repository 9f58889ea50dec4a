// Streams, events and graph capture.

#include <thread>
#include <utility>

#include "state.hpp"

struct CUevent_st {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  std::uint64_t position = 0;
};

struct CUgraph_st {
  std::vector<std::function<void()>> work;
};

namespace standin {
namespace {

void run_stream(CUstream stream) {
  Lock lock(state().mutex);
  for (;;) {
    stream->wake.wait(lock, [&] { return !stream->queue.empty() || stream->destroyed; });
    if (stream->queue.empty()) return;
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock.lock();
    while (!stream->queue.empty()) {
      std::function<void()> work = std::move(stream->queue.front());
      stream->queue.pop_front();
      lock.unlock();
      std::exchange(work, {})();
      lock.lock();
      ++stream->finished;
      state().progress.notify_all();
    }
  }
}

CUstream new_stream() {
  CUstream stream = &state().streams.emplace_back();
  stream->context = current_context();
  stream->id = state().streams.size();
  std::thread(run_stream, stream).detach();
  return stream;
}

CUresult with_stream(CUstream handle, const std::function<CUresult(Lock&, CUstream)>& body) {
  return enter(Needs::context, [&](Lock& lock) { return body(lock, resolve(handle)); });
}

}  // namespace

CUstream resolve(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    if (stream->destroyed) std::abort();  // The real driver may crash here too.
    return stream;
  }
  static std::uint64_t threads = 0;
  std::uint64_t& serial = this_thread().serial;
  if (stream == CU_STREAM_PER_THREAD && serial == 0) serial = ++threads;
  CUstream& standard = stream == CU_STREAM_PER_THREAD
                           ? current_context()->per_thread_streams[serial]
                           : current_context()->default_stream;
  if (standard == nullptr) standard = new_stream();
  return standard;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  stream = resolve(stream);
  if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    stream->captured.push_back(std::move(work));
    return CUDA_SUCCESS;
  }
  stream->queue.push_back(std::move(work));
  ++stream->submitted;
  stream->wake.notify_one();
  return CUDA_SUCCESS;
}

void wait_for_stream(Lock& lock, CUstream stream) {
  state().progress.wait(lock,
                        [&, wanted = stream->submitted] { return stream->finished >= wanted; });
}

void wait_for_context(Lock& lock, CUcontext context) {
  for (std::size_t i = 0; i < state().streams.size(); ++i) {  // NOLINT: it grows during the waits.
    if (state().streams[i].context == context) wait_for_stream(lock, &state().streams[i]);
  }
}

bool break_captures() {
  bool any = false;
  for (CUstream_st& stream : state().streams) {
    if (stream.capture == CU_STREAM_CAPTURE_STATUS_NONE) continue;
    stream.capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    any = true;
  }
  return any;
}

}  // namespace standin

using namespace standin;

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return enter(Needs::context, [&](Lock&) {
    *stream = new_stream();
    return CUDA_SUCCESS;
  });
}

/// A stream of a new green context within the current one. CUDA 12.0 has no calls for that.
extern "C" CUresult standin_green_stream(CUstream* stream) {
  return enter(Needs::context, [&](Lock&) {
    *stream = new_stream();
    (*stream)->green_context = &state().other_contexts.emplace_back(
        CUctx_st{current_context()->ordinal, current_context()->physical, true});
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return with_stream(handle, [](Lock&, CUstream stream) {
    stream->destroyed = true;
    stream->wake.notify_one();
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return enter(handle <= CU_STREAM_PER_THREAD ? Needs::context : Needs::driver, [&](Lock&) {
    const CUstream_st& stream = *resolve(handle);
    *context = stream.green_context != nullptr ? stream.green_context : stream.context;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return with_stream(handle, [&](Lock&, CUstream stream) {
    if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE) {  // As with the real driver.
      stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
      return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    *id = stream->id;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return enter(Needs::context, [&](Lock&) {
    return enqueue(stream, [mark = *event] {
      Lock lock(state().mutex);
      state().progress.wait(
          lock, [&] { return mark.stream == nullptr || mark.stream->finished >= mark.position; });
    });
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return with_stream(handle, [](Lock& lock, CUstream stream) {
    wait_for_stream(lock, stream);
    return stream->context->fault;
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return with_stream(handle, [](Lock&, CUstream stream) {
    return stream->finished == stream->submitted ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return enter(Needs::context, [&](Lock&) { return enqueue(stream, [=] { function(argument); }); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return enter(Needs::context, [&](Lock&) {
    *event = new CUevent_st{current_context()};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return with_stream(handle, [&](Lock&, CUstream stream) {
    if (stream->context != event->context) return CUDA_ERROR_INVALID_HANDLE;
    event->stream = stream;
    event->position = stream->submitted;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  return enter(Needs::context, [&](Lock&) {
    if (this_thread().mode != CU_STREAM_CAPTURE_MODE_RELAXED && break_captures()) {
      return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    const bool reached = event->stream == nullptr || event->stream->finished >= event->position;
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, this_thread().mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return with_stream(handle, [&](Lock&, CUstream stream) {
    *status = stream->capture;
    return CUDA_SUCCESS;
  });
}

// No capture here spans streams.
CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph*, const CUgraphNode**, size_t*) {
  *id = reinterpret_cast<cuuint64_t>(handle);
  return cuStreamIsCapturing(handle, status);
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode /*mode*/) {
  return with_stream(handle, [](Lock&, CUstream stream) {
    stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return with_stream(handle, [&](Lock&, CUstream stream) {
    static auto& graphs = *new std::deque<CUgraph_st>;
    *graph = &graphs.emplace_back(CUgraph_st{std::exchange(stream->captured, {})});
    return std::exchange(stream->capture, CU_STREAM_CAPTURE_STATUS_NONE) ==
                   CU_STREAM_CAPTURE_STATUS_ACTIVE
               ? CUDA_SUCCESS
               : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* replay, CUgraph graph, unsigned long long) {
  *replay = reinterpret_cast<CUgraphExec>(graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec replay, CUstream stream) {
  return enter(Needs::context, [&](Lock&) {
    for (const auto& work : reinterpret_cast<CUgraph>(replay)->work) enqueue(stream, work);
    return CUDA_SUCCESS;
  });
}
