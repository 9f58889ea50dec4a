#pragma once

// A stand-in for libcuda.so.1, so that machines with no GPU run the real CUDA back end.
//
// It has two devices. Their memory is memfds, at addresses that the host cannot touch, and starts
// out dirty. Each stream runs its work late, on a thread of its own, and work that touches unmapped
// or read-only memory poisons its context, as on a GPU. Events and kernels work only with streams
// of their own context. No stream waits for another unless it is told to, not even the default one.
//
// STANDIN_DEVICES=mig makes the devices MIG instances, and STANDIN_DEVICES=twins gives them one
// UUID. Each process has a device's memory to itself, unless STANDIN_BYTES gives its size: then
// all processes with that same value share it. STANDIN_GATE names a FIFO, and cuInit then takes
// until that has been opened for writing and closed.

#include <cuda.h>

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

struct CUctx_st {
  int ordinal = 0;
  int physical = 0;
  bool active = false;
  CUresult fault = CUDA_SUCCESS;
  CUstream default_stream = nullptr;
  std::map<std::uint64_t, CUstream> per_thread_streams{};
};

struct CUstream_st {
  CUcontext context = nullptr;
  /// For a green context's stream, the handle that the driver reports in the place of `context`.
  CUcontext green_context = nullptr;
  std::uint64_t id = 0;
  std::deque<std::function<void()>> queue;
  std::condition_variable wake;
  std::uint64_t submitted = 0;
  std::uint64_t finished = 0;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  std::vector<std::function<void()>> captured;
  bool destroyed = false;
};

// The library asks for this signature, and the headers of CUDA 13 declare only a later one.
#if CUDA_VERSION >= 13000
#undef cuStreamGetCaptureInfo
#define cuStreamGetCaptureInfo cuStreamGetCaptureInfo_v2
extern "C" CUresult cuStreamGetCaptureInfo(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                           const CUgraphNode**, size_t*);
#endif

namespace standin {

inline constexpr std::size_t page_bytes = 2 << 20;
inline constexpr std::size_t device_bytes = std::size_t{8} << 30;

/// Physical memory. The stand-in reaches it through `shadow`.
struct Allocation {
  Allocation(int fd, std::size_t bytes, int physical, bool for_rdma = false);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  char* shadow;
  std::size_t bytes;
  int physical;
  bool for_rdma;
};

struct Mapped {
  std::shared_ptr<Allocation> allocation;
  std::size_t bytes = 0;
  std::array<CUmemAccess_flags, 2> access{};  // By ordinal.
  int plain_fd = -1;                          // Only memory from cuMemAlloc has one.
  std::uint64_t id = 0;
  CUcontext opened_in = nullptr;  // Set for a raw handle.
};

struct State {
  std::mutex mutex;
  std::condition_variable progress;
  int initialised_in = 0;         // A process id.
  std::deque<CUctx_st> contexts;  // The primary ones, by ordinal.
  std::deque<CUctx_st> other_contexts;
  std::deque<CUstream_st> streams;
  std::map<CUdeviceptr, Mapped> mapped;
  std::map<CUdeviceptr, std::size_t> reserved;
  std::map<CUdeviceptr, std::size_t> pinned;
  long calls_until_failure = 0;
  std::map<std::string, long> counts;
};

State& state();

/// Whether STANDIN_LACKS lists it: "export", "import" (which then gives zeros), "sharing" (the
/// same, but only in a process that has exported nothing), "peer-access", "peer-grants" (the
/// devices say that they are peers, and are refused access), "rdma", "capable-memory" (it is
/// declared, and then refused), "read-only-pins", "stream-writes" or "stream-waits".
bool lacks(std::string_view feature);

/// Whether one device may be given access to another's memory.
bool are_peers(int physical, int other);

using Lock = std::unique_lock<std::mutex>;

/// It has no destructor, because exit handlers call the driver after a thread's have run.
struct ThreadState {
  std::array<CUcontext, 64> stack{};
  std::size_t depth = 0;
  std::uint64_t serial = 0;  // Given with its first stream of its own.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};
static_assert(std::is_trivially_destructible_v<ThreadState>);
ThreadState& this_thread();

/// What a call needs. Only calls above `nothing` can be made to fail; the others are clean-ups.
enum class Needs { nothing, driver, context };

/// Runs `body(lock)` with the state locked, after the checks that every call shares.
CUresult enter(Needs needs, const std::function<CUresult(Lock&)>& body);

CUcontext current_context();

CUdeviceptr reserve(std::size_t bytes);
CUresult unreserve(CUdeviceptr base, std::size_t bytes);

/// The mapping that holds `address`, or the map's end.
std::map<CUdeviceptr, Mapped>::iterator find_mapped(CUdeviceptr address);
bool is_inside(const std::map<CUdeviceptr, std::size_t>& ranges, CUdeviceptr address);

void wait_for_context(Lock& lock, CUcontext context);

/// Invalidates every capture in progress, and says whether there was one.
bool break_captures();

/// Queues `work`, which runs with the state unlocked.
CUresult enqueue(CUstream stream, std::function<void()> work);
CUstream resolve(CUstream stream);
void wait_for_stream(Lock& lock, CUstream stream);

}  // namespace standin
