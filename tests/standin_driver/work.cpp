// What streams run: copies, fills and host twins of the project's kernels.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <span>
#include <string_view>
#include <thread>

#include "backend/batch.hpp"
#include "backend/delta.hpp"
#include "backend/scatter.hpp"
#include "backend/signal.hpp"
#include "backend/transfer.hpp"
#include "state.hpp"

struct CUmod_st {
  CUcontext context;
  const char* text;
};

struct CUfunc_st {
  CUcontext context;
  const char* entry;
};

namespace standin {
namespace {

struct Fault {};

/// Adjacent bytes that the stand-in can touch, and what keeps them there.
struct Window {
  char* data;
  std::size_t bytes;
  std::shared_ptr<Allocation> allocation;
};

// Addresses are looked up when the work runs, not when it is queued.
Window reach(CUcontext context, CUdeviceptr address, std::size_t bytes, bool write, bool host_too) {
  const Lock lock(state().mutex);
  const auto found = find_mapped(address);
  if (found == state().mapped.end()) {
    if (!host_too) throw Fault();
    return {reinterpret_cast<char*>(address), bytes, nullptr};
  }
  const auto& [base, mapping] = *found;
  const CUmemAccess_flags access = mapping.access.at(context->ordinal);
  if (access != CU_MEM_ACCESS_FLAGS_PROT_READWRITE &&
      (write || access != CU_MEM_ACCESS_FLAGS_PROT_READ)) {
    throw Fault();
  }
  return {mapping.allocation->shadow + (address - base),
          std::min<std::size_t>(bytes, base + mapping.bytes - address), mapping.allocation};
}

struct Side {
  CUcontext context;
  CUdeviceptr address;
  bool on_host = false;
};

// The driver copies plain memory from anywhere. Virtual memory needs the access that was set for
// it.
Side side_of_copy(CUcontext of_stream, CUdeviceptr address) {
  const auto found = find_mapped(address);
  if (found != state().mapped.end() && found->second.id != 0) {
    const auto& access = found->second.access;
    const auto home = std::ranges::find(access, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    return {&state().contexts.at(home - access.begin()), address};
  }
  return {of_stream, address, !is_inside(state().reserved, address)};
}

void move_bytes(Side to, Side from, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const Window out = reach(to.context, to.address + done, bytes - done, true, to.on_host);
    const Window in = reach(from.context, from.address + done, out.bytes, false, from.on_host);
    std::memcpy(out.data, in.data, in.bytes);
    done += in.bytes;
  }
}

CUresult launch(CUstream stream, std::function<void()> work) {
  return enqueue(stream, [context = resolve(stream)->context, work = std::move(work)] {
    try {
      work();
    } catch (const Fault&) {
      const Lock lock(state().mutex);
      context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    }
  });
}

void copy_strided(CUcontext context, CUdeviceptr to, const tensorshm::StridedSource& from) {
  for (long long run = 0; run < from.run_count; ++run) {
    const auto address = reinterpret_cast<CUdeviceptr>(run_address(from, run));
    if ((address | to | from.run_bytes) % from.word_bytes != 0) throw Fault();
    move_bytes({context, to + run * from.run_bytes}, {context, address}, from.run_bytes);
  }
}

void copy_batch(CUcontext context, const tensorshm::CopyBatch& batch) {
  for (const tensorshm::Copy& copy : std::span(batch.copies, batch.count)) {
    const auto to = reinterpret_cast<CUdeviceptr>(copy.to);
    if (to % 16 != 0) throw Fault();
    move_bytes({context, to}, {context, reinterpret_cast<CUdeviceptr>(copy.from)}, copy.bytes);
  }
}

std::span<unsigned> words_at(CUcontext context, CUdeviceptr address, unsigned count, bool write) {
  const Window window = reach(context, address, count * sizeof(unsigned), write, false);
  if (window.bytes != count * sizeof(unsigned)) throw Fault();
  return {reinterpret_cast<unsigned*>(window.data), count};
}

/// Turns a device's addresses into the stand-in's own, which are valid while it lives.
class Windows {
 public:
  explicit Windows(CUcontext context) : context_(context) {}

  template <class T>
  void open(T*& pointer, long long first_byte, long long end_byte, bool write) {
    const auto bytes = static_cast<std::size_t>(end_byte - first_byte);
    const Window& window = open_.emplace_back(
        reach(context_, reinterpret_cast<CUdeviceptr>(pointer) + first_byte, bytes, write, false));
    if (window.bytes != bytes) throw Fault();
    pointer = reinterpret_cast<T*>(window.data - first_byte);
  }

 private:
  CUcontext context_;
  std::vector<Window> open_;
};

void check_pinned(const void* flags) {
  const Lock lock(state().mutex);
  if (!is_inside(state().pinned, reinterpret_cast<CUdeviceptr>(flags))) throw Fault();
}

// A kernel reaches only registered memory of the host.
void scatter(CUcontext context, const tensorshm::Scatter& job) {
  const auto side = [&](const char* pointer) {
    const auto address = reinterpret_cast<CUdeviceptr>(pointer);
    const Lock lock(state().mutex);
    return Side{context, address, is_inside(state().pinned, address)};
  };
  for (unsigned number = 0; number < unit_count(job); ++number) {
    const tensorshm::Scatter::Unit unit = unit_of(job, number);
    move_bytes(side(unit.to), side(unit.from), unit.bytes);
  }
}

void signal_step(CUcontext context, tensorshm::Signal signal) {
  Windows windows(context);
  windows.open(signal.steps, 0, sizeof *signal.steps, true);
  check_pinned(signal.ranks);
  send_signal(signal);
}

void transfer(CUcontext context, tensorshm::Transfer job) {
  Windows windows(context);
  windows.open(job.steps, 0, sizeof *job.steps, false);
  const bool stages = job.action == tensorshm::Transfer::Action::stage;
  for (int i = 0; i < job.stage_count; ++i)
    windows.open(job.stages[i], 0, 2 * job.slot_bytes, stages);
  long long first = 0;
  long long end = job.tensor.run_bytes;
  for (int axis = 0; axis < job.tensor.axes; ++axis) {
    const long long far = (job.tensor.extents[axis] - 1) * job.tensor.stride_bytes[axis];
    (far < 0 ? first : end) += far;
  }
  if (job.bytes != 0) windows.open(job.tensor.data, first, end, !stages);
  run_transfer(job, {0, 1});
}

void delta(CUcontext context, tensorshm::Delta job) {
  using tensorshm::Delta;
  Windows windows(context);
  const auto open = [&]<class T>(T*& items, long long count, bool write) {
    if (items != nullptr && count != 0) windows.open(items, 0, count * sizeof(T), write);
  };
  open(job.tensors, job.tensor_count, false);
  std::vector<Delta::Tensor> tensors(job.tensors, job.tensors + job.tensor_count);
  for (Delta::Tensor& it : tensors) {
    open(it.older, it.bytes, false);
    open(it.newer, it.bytes, job.action == Delta::Action::apply);
  }
  job.tensors = tensors.data();
  open(job.sums, 2LL * Delta::sum_slots, true);
  open(job.counts, job.end_tile, true);
  open(job.starts, job.end_tile + 1, false);
  if (job.starts != nullptr) {
    open(job.records, job.starts[job.end_tile] - job.starts[job.first_tile],
         job.action == Delta::Action::encode);
  }
  // One strand at a time, as on a GPU, while the host's back end takes a band at a time.
  using enum Delta::Action;
  using tensorshm::delta::run;
  constexpr std::array actions{run<1, checksum>, run<1, compare>, run<1, encode>, run<1, apply>};
  constexpr int threads = 3 * Delta::strands;
  for (int thread = 0; thread < threads; ++thread)
    actions.at(static_cast<std::size_t>(job.action))(job, thread, threads);
}

/// Empty for a kernel that has no twin.
std::function<void()> twin_of(std::string_view entry, CUcontext context, void** arguments) {
  if (entry.starts_with(".entry signal_step")) {
    return [=, it = *static_cast<tensorshm::Signal*>(arguments[0])] { signal_step(context, it); };
  }
  if (entry.starts_with(".entry transfer")) {
    return [=, it = *static_cast<tensorshm::Transfer*>(arguments[0])] { transfer(context, it); };
  }
  if (entry.starts_with(".entry delta_")) {
    return [=, it = *static_cast<tensorshm::Delta*>(arguments[0])] { delta(context, it); };
  }
  if (entry.starts_with(".entry copy_batch")) {
    return [=, it = *static_cast<tensorshm::CopyBatch*>(arguments[0])] { copy_batch(context, it); };
  }
  if (entry.starts_with(".entry scatter")) {
    return [=, it = *static_cast<tensorshm::Scatter*>(arguments[0])] { scatter(context, it); };
  }
  const auto first = *static_cast<CUdeviceptr*>(arguments[0]);
  if (entry.starts_with(".entry write_byte")) {
    return [=] { *reach(context, first, 1, true, false).data = 1; };
  }
  if (entry.starts_with(".entry copy_strided")) {
    return [=, from = *static_cast<tensorshm::StridedSource*>(arguments[1])] {
      copy_strided(context, first, from);
    };
  }
  const bool fills = entry.starts_with(".entry fill_frame");
  if (!fills && !entry.starts_with(".entry check_frame")) return {};
  const unsigned count = *static_cast<unsigned*>(arguments[1]);
  const unsigned value = *static_cast<unsigned*>(arguments[2]);
  if (fills) return [=] { std::ranges::fill(words_at(context, first, count, true), value); };
  return [=, wrong = *static_cast<CUdeviceptr*>(arguments[3])] {
    if (std::ranges::count(words_at(context, first, count, false), value) == count) return;
    words_at(context, wrong, 1, true)[0] = 1;
  };
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enter(Needs::context, [&](Lock& lock) {
    const Side out = side_of_copy(resolve(stream)->context, to);
    const Side in = side_of_copy(resolve(stream)->context, from);
    for (const Side& side : {out, in}) {
      const auto after = state().pinned.upper_bound(side.address);
      if (is_inside(state().pinned, side.address) &&
          side.address + bytes > std::prev(after)->first + std::prev(after)->second) {
        return CUDA_ERROR_INVALID_VALUE;
      }
    }
    launch(stream, [=] { move_bytes(out, in, bytes); });
    for (const Side& side : {out, in}) {
      const bool pageable = side.on_host && !is_inside(state().pinned, side.address);
      if (pageable) wait_for_stream(lock, resolve(stream));
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream) {
  return enter(Needs::context, [&](Lock&) {
    return launch(stream, [=] { move_bytes({to_context, to}, {from_context, from}, bytes); });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return enter(Needs::context, [&](Lock&) {
    return launch(stream, [=, context = resolve(stream)->context] {
      for (std::size_t done = 0; done < bytes;) {
        const Window out = reach(context, to + done, bytes - done, true, false);
        std::memset(out.data, value, out.bytes);
        done += out.bytes;
      }
    });
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned /*flags*/) {
  return enter(Needs::context, [&](Lock&) {
    if (lacks("stream-writes")) return CUDA_ERROR_NOT_SUPPORTED;
    if (resolve(stream)->context != current_context()) return CUDA_ERROR_INVALID_CONTEXT;
    return launch(stream, [=, context = current_context()] {
      const Lock lock(state().mutex);
      if (!is_inside(state().pinned, address)) throw Fault();
      if (context->fault != CUDA_SUCCESS) return;  // Nothing runs after a fault.
      std::atomic_ref(*reinterpret_cast<cuuint32_t*>(address)).store(value);
    });
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  return enter(Needs::context, [&](Lock&) {
    if (flags != CU_STREAM_WAIT_VALUE_GEQ || lacks("stream-waits")) return CUDA_ERROR_NOT_SUPPORTED;
    if (resolve(stream)->context != current_context()) return CUDA_ERROR_INVALID_CONTEXT;
    return launch(stream, [=, flag = reinterpret_cast<cuuint32_t*>(address)] {
      for (check_pinned(flag); std::atomic_ref(*flag).load() < value; check_pinned(flag)) {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    });
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return enter(Needs::context, [&](Lock&) {
    static auto& modules = *new std::deque<CUmod_st>;
    *module = &modules.emplace_back(CUmod_st{current_context(), static_cast<const char*>(image)});
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return enter(Needs::context, [&](Lock&) {
    static auto& functions = *new std::deque<CUfunc_st>;
    const char* entry = std::strstr(module->text, (std::string(".entry ") + name).c_str());
    if (entry == nullptr) return CUDA_ERROR_NOT_FOUND;
    *function = &functions.emplace_back(CUfunc_st{module->context, entry});
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  return enter(Needs::context, [&](Lock&) {
    if (function->context != resolve(stream)->context) return CUDA_ERROR_INVALID_HANDLE;
    std::function<void()> twin = twin_of(function->entry, function->context, arguments);
    return twin ? launch(stream, std::move(twin)) : CUDA_ERROR_NOT_SUPPORTED;
  });
}
