#include "backend/host/host.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "backend/gather.hpp"
#include "core/fail.hpp"
#include "os/host_memory.hpp"
#include "os/huge_pages.hpp"
#include "os/memfd.hpp"
#include "os/system_error.hpp"

namespace tensorshm::host {
namespace {

class HostMemory final : public Memory {
 public:
  std::uint64_t granularity_bytes() override { return ::sysconf(_SC_PAGESIZE); }
  bool can_export() override { return true; }
  void check_room(std::uint64_t bytes) override { os::check_host_room(bytes); }
  std::optional<std::uint64_t> free_bytes() override {
    const std::optional<os::HostRoom> room = os::find_host_room();
    return room ? std::optional(room->bytes) : std::nullopt;
  }

  Range reserve(std::uint64_t bytes) override { return os::reserve_addresses(bytes); }
  void unreserve(Range range) noexcept override { ::munmap(range.data(), range.size()); }

  os::Fd create(Range range) override {
    const auto lock = os::block_fork();
    os::Fd segment = os::make_memfd("tensorshm-segment", range.size());
    map(range, segment, Access::write);
    // A child's copy of this mapping could change the version after it is published.
    ::madvise(range.data(), range.size(), MADV_DONTFORK);
    return segment;
  }

  void map(Range range, const os::Fd& segment, Access access) override {
    if (segment.size_bytes() < range.size()) {
      fail<FormatError>("a segment is smaller than its manifest says");
    }
    const int protection = PROT_READ | (access == Access::read ? 0 : PROT_WRITE);
    const int sharing = access == Access::copy_on_write ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
    if (::mmap(range.data(), range.size(), protection, sharing | MAP_FIXED, segment.get(), 0) ==
        MAP_FAILED) {
      os::throw_errno("map host memory");
    }
  }

  void seal(Range range, const os::Fd& segment, bool writable) override {
    if (writable) {
      ::madvise(range.data(), range.size(), MADV_DOFORK);
      return;
    }
    // Frameworks still take the draft's tensors for writable, so a write must not crash.
    map(range, segment, Access::copy_on_write);
    freeze(segment);
  }

  void freeze(const os::Fd& segment) override {
    constexpr int seal_future_write = 0x10;  // The headers of glibc 2.28 lack it.
    if (::fcntl(segment.get(), F_ADD_SEALS, seal_future_write) != 0 && errno != EINVAL) {
      os::throw_errno("seal host memory");  // EINVAL: Linux before 5.1 lacks this seal.
    }
  }

  void vacate(Range range) noexcept override {
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    [[maybe_unused]] void* same = ::mmap(range.data(), range.size(), PROT_NONE, flags, -1, 0);
  }
};

class HostKernels final : public Kernels {
 public:
  void zero(StreamRef /*stream*/, Range /*range*/) override {}  // A new memfd reads as zeros.
  void copy(StreamRef /*stream*/, void* to, const void* from, std::uint64_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void copy_batch(StreamRef stream, std::span<const Copy> copies) override {
    for (const Copy& it : copies) copy(stream, it.to, it.from, it.bytes);
  }
  void copy_to_peer(StreamRef stream, Device /*peer*/, void* to, const void* from,
                    std::uint64_t bytes) override {
    copy(stream, to, from, bytes);
  }
  void copy_strided(StreamRef /*stream*/, void* to, const StridedSource& from) override {
    gather(
        from, 0,
        {static_cast<std::byte*>(to), static_cast<std::size_t>(from.run_bytes * from.run_count)});
  }
  void scatter(StreamRef stream, const Scatter& job, bool /*is_arena_here*/) override {
    for (unsigned number = 0; number < unit_count(job); ++number) {
      const Scatter::Unit unit = unit_of(job, number);
      copy(stream, unit.to, unit.from, unit.bytes);
    }
  }
  void signal(StreamRef /*stream*/, const Signal& signal) override { send_signal(signal); }
  void transfer(StreamRef /*stream*/, const Transfer& job) override { run_transfer(job, {0, 1}); }
  void delta(StreamRef /*stream*/, const Delta& job) override { delta::run_on_host(job); }
};

class NoStreams final : public Streams {
 public:
  StreamRef create() override { return {}; }
  bool owns(StreamRef /*stream*/) override { return true; }
  StreamFacts inspect(StreamRef /*stream*/) override { return {}; }
  EventRef create_event() override { return {}; }
  void destroy_event(EventRef /*event*/) noexcept override {}
  void record(StreamRef /*stream*/, EventRef /*event*/) override {}
  bool try_record(StreamRef /*stream*/, std::uint64_t /*id*/, EventRef /*event*/) override {
    return true;
  }
  void wait_event(StreamRef /*stream*/, EventRef /*event*/) override {}
  bool reached(EventRef /*event*/) override { return true; }
  void synchronize() override {}
  void drain() override {}
};

}  // namespace

Backend& backend() {
  static auto* const instance =
      new Backend(Device::cpu(), {},
                  {std::make_unique<HostMemory>(), std::make_unique<HostKernels>(),
                   std::make_unique<NoStreams>()});
  return *instance;
}

}  // namespace tensorshm::host
