// Segments: virtual-memory allocations, exported as descriptors.

#include <fcntl.h>

#include "backend/gpu/device.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm::gpu {
namespace {

// AMD's own is 4 KiB, but smaller pages than this are slow there too.
constexpr std::size_t least_granularity_bytes = 2 << 20;

// A mapping or a descriptor keeps the allocation alive, so handles are held only briefly.
class AllocationHandle {
 public:
  explicit AllocationHandle(Calls& calls) : calls_(calls) {}
  AllocationHandle(const AllocationHandle&) = delete;
  AllocationHandle& operator=(const AllocationHandle&) = delete;
  ~AllocationHandle() {
    if (value != nullptr) calls_.release(value);
  }

  Calls::Handle value = nullptr;

 private:
  Calls& calls_;
};

}  // namespace

std::uint64_t GpuDevice::granularity_bytes() {
  if (const std::uint64_t known = granularity_bytes_; known != 0) return known;
  std::size_t bytes = 0;
  if (exports_memory()) calls_.check(calls_.granularity(index_, bytes), "find the GPU's page size");
  return granularity_bytes_ = std::max(bytes, least_granularity_bytes);
}

// Finding it out segment by segment would, for a moment, take all memory from everybody else.
void GpuDevice::check_room(std::uint64_t bytes) {
  if (bytes <= entry_segment_bytes) return;
  const Scope scope(*this);
  fail_unless_free(bytes, false);
}

void GpuDevice::fail_unless_free(std::uint64_t bytes, bool failed_already) const {
  std::size_t free = 0;
  std::size_t total = 0;
  if (calls_.memory_info(free, total) != 0 || (!failed_already && bytes <= free)) return;
  fail<OutOfMemory>(
      "cannot allocate {} on {}, which has {} free of {}; `tensorshm ls` shows the entries that "
      "hold memory",
      format_bytes(bytes), to_string(device()), format_bytes(free), format_bytes(total));
}

Backend::Range GpuDevice::reserve(std::uint64_t bytes) {
  const Scope scope(*this);
  void* base = nullptr;
  if (const Status status = calls_.reserve(bytes, base); status != 0) {
    calls_.raise(status, fmt::format("reserve {} of GPU addresses", format_bytes(bytes)));
  }
  return {static_cast<std::byte*>(base), bytes};
}

void GpuDevice::unreserve(Range range) noexcept {
  clean_up([&] { calls_.unreserve(range); });
}

os::Fd GpuDevice::create(Range range) {
  const Scope scope(*this);
  AllocationHandle handle(calls_);
  const Status status = calls_.create(index_, range.size(), handle.value);
  if (calls_.classify(status) == Fault::out_of_memory) fail_unless_free(range.size(), true);
  calls_.check(status, "allocate GPU memory");

  int fd = -1;
  check_with_descriptors(calls_.export_fd(handle.value, fd), "export GPU memory");
  os::Fd segment(fd);
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  calls_.check(calls_.map(range, handle.value), "map GPU memory");
  return segment;
}

void GpuDevice::map(Range range, const os::Fd& segment, Access /*access*/) {
  const Scope scope(*this);
  AllocationHandle handle(calls_);
  check_with_descriptors(calls_.import_fd(segment.get(), handle.value), "import GPU memory");
  calls_.check(calls_.map(range, handle.value), "map GPU memory");
}

void GpuDevice::grant(Range whole, Access access) {
  const Scope scope(*this);
  calls_.check(calls_.set_access(index_, whole, access == Access::write),
               "set the GPU's access to its memory");
}

void GpuDevice::unmap(Range range) noexcept {
  clean_up([&] { calls_.unmap(range); });
}

void GpuDevice::pin(Range range) {
  const Scope scope(*this);
  calls_.check(calls_.register_host(range, false), "pin host memory");
}

bool GpuDevice::can_reach(Backend& peer) {
  int can = 0;
  calls_.check(calls_.can_reach(index_, peer.device().index, can),
               "ask whether two GPUs are peers");
  return can != 0;
}

// The driver has no error for running out of descriptors, and blames something else.
void GpuDevice::check_with_descriptors(Status status, std::string_view action) const {
  if (status == 0) return;
  os::check_descriptors_left(action);
  calls_.raise(status, action);
}

}  // namespace tensorshm::gpu
