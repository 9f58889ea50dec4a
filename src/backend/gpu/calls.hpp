#pragma once

#include <optional>
#include <span>
#include <string>

#include "backend/backend.hpp"

namespace tensorshm::gpu {

/// A vendor's own result code. Zero is success.
using Status = int;

/// The results that callers tell apart.
enum class Fault : std::uint8_t {
  other,
  not_ready,
  refused,
  out_of_memory,
  unsupported,
  wrong_context,
};

/// The kernels that are loaded together.
enum class Module : std::uint8_t { copies, groups, deltas };

/// What host memory is registered for: copies, copies from a read-only mapping, or kernels too.
enum class HostUse : std::uint8_t { copies, reading, kernels };

struct PointerFacts {
  enum class Kind : std::uint8_t { unknown, host, device, managed };
  Kind kind = Kind::unknown;
  int device = 0;
  bool from_async_pool = false;
  std::uint64_t id = 0;
};

struct StreamHome {
  int device = 0;
  /// False for a green context's stream too, and until the device has been entered.
  bool in_primary_context = true;
};

/// What a new allocation is for.
struct AllocationKind {
  int device = 0;
  bool for_rdma = false;
};

/// What a vendor's words are for the things that errors mention.
struct Vendor {
  DeviceKind kind;
  const char* name;
  const char* prefix;     ///< Of its calls: "cuda" as in cudaMalloc.
  bool waits_everywhere;  ///< Whether graphs and the default stream may wait for memory too.
};

/// One vendor's driver calls, with no logic. All else that a GPU back end does is shared.
///
/// Those that take no device act on the one that this thread has entered.
class Calls {
 public:
  using Handle = void*;

  /// What enter() changed.
  struct Entered {
    std::optional<int> previous;
    int capture_mode = 0;
  };

  Calls() = default;
  Calls(const Calls&) = delete;
  Calls& operator=(const Calls&) = delete;
  virtual ~Calls() = default;

  virtual Vendor vendor() const = 0;
  virtual Fault classify(Status status) const = 0;
  virtual std::string describe(Status status) const = 0;
  /// Throws "cannot <action>", as OutOfMemory, Unsupported or DeviceError, unless it succeeded.
  void check(Status status, std::string_view action) const {
    if (status != 0) raise(status, action);
  }
  [[noreturn]] void raise(Status status, std::string_view action) const;

  virtual int device_count() const = 0;
  virtual Status uuid(int device, Id& out) = 0;
  /// Whether it is one of the instances that NVIDIA's Multi-Instance GPU cuts a card into.
  virtual bool is_mig(int /*device*/) { return false; }
  /// Whether this process may have work there. Asking makes no context.
  virtual Status is_in_use(int device, bool& out) = 0;
  /// The calling thread's, or 0.
  virtual int current_device() = 0;
  /// Makes the device current, in the capture mode that breaks nobody's graph capture.
  virtual Status enter(int device, Entered& out) = 0;
  virtual void leave(const Entered& entered) noexcept = 0;
  virtual Status can_reach(int device, int peer, int& out) = 0;
  virtual Status memory_info(std::size_t& free, std::size_t& total) = 0;
  virtual Status inspect(const void* pointer, PointerFacts& out) = 0;

  // Virtual memory.
  /// False if the driver says that it cannot. Whether it can is found out by trying.
  virtual Status may_export(int device, bool& out) = 0;
  /// The same for memory that network cards can reach.
  virtual Status may_offer_rdma(int device, bool& out) = 0;
  virtual Status granularity(AllocationKind kind, std::size_t& out) = 0;
  virtual Status reserve(std::size_t bytes, void*& out) = 0;
  virtual Status unreserve(Range range) = 0;
  virtual Status create(AllocationKind kind, std::size_t bytes, Handle& out) = 0;
  virtual Status release(Handle memory) = 0;
  virtual Status export_fd(Handle memory, int& out) = 0;
  virtual Status import_fd(int fd, Handle& out) = 0;
  virtual Status map(Range range, Handle memory) = 0;
  virtual Status unmap(Range range) = 0;
  /// Leaves other devices' access as it is.
  virtual Status set_access(std::span<const int> devices, Range range, bool writable) = 0;

  // Plain and host memory.
  virtual Status allocate(std::size_t bytes, void*& out) = 0;
  virtual Status free(void* base) = 0;
  virtual Status range_of(const void* inside, void*& base, std::size_t& bytes) = 0;
  virtual Status export_raw(const void* base, RawHandle& out) = 0;
  virtual Status open_raw(const RawHandle& handle, void*& out) = 0;
  virtual Status close_raw(void* base) = 0;
  virtual Status register_host(Range range, HostUse use) = 0;
  virtual Status unregister_host(void* base) = 0;
  virtual Status host_on_device(void* host, void*& out) = 0;

  // Work.
  virtual Status zero(StreamRef stream, Range range) = 0;
  virtual Status copy(StreamRef stream, void* to, const void* from, std::size_t bytes) = 0;
  virtual Status copy_between(StreamRef stream, int to_device, void* to, int from_device,
                              const void* from, std::size_t bytes) = 0;
  /// It may also throw.
  virtual Status load(Module module, Handle& out) = 0;
  virtual Status find_kernel(Handle module, const char* name, Handle& out) = 0;
  virtual Status launch(StreamRef stream, Handle kernel, unsigned blocks, unsigned threads,
                        void** arguments) = 0;
  virtual Status write_flag(StreamRef stream, void* on_device, std::uint32_t value) = 0;
  /// Until it is not zero.
  virtual Status await_flag(StreamRef stream, void* on_device) = 0;

  // Ordering.
  virtual Status create_stream(StreamRef& out) = 0;
  virtual Status home_of(StreamRef stream, StreamHome& out) = 0;
  /// Also for the default stream while using it would touch another's capture.
  virtual Status is_capturing(StreamRef stream, bool& out) = 0;
  virtual std::uint64_t capture_id(StreamRef /*stream*/) { return 0; }
  virtual Status stream_id(StreamRef stream, std::uint64_t& out) = 0;
  virtual Status create_event(EventRef& out) = 0;
  virtual Status destroy_event(EventRef event) = 0;
  virtual Status record(StreamRef stream, EventRef event) = 0;
  virtual Status wait_event(StreamRef stream, EventRef event) = 0;
  virtual Status query(EventRef event) = 0;
  virtual Status synchronize() = 0;
};

[[noreturn]] void throw_forked(const char* vendor);

}  // namespace tensorshm::gpu
