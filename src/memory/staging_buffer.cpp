#include "memory/staging_buffer.hpp"

#include <sys/mman.h>

#include <map>
#include <mutex>
#include <vector>

#include "os/huge_pages.hpp"
#include "os/system_error.hpp"

namespace tensorshm {
namespace {

struct IdleBuffers {
  std::mutex mutex;
  std::map<Backend*, std::vector<std::unique_ptr<StagingBuffer>>> by_backend;
};

Range allocate_pinned(Backend& backend, std::uint64_t bytes) {
  const Range range = allocate_for_pinning(bytes);
  try {
    backend.memory().pin(range, Access::write);
  } catch (...) {
    ::munmap(range.data(), bytes);
    throw;
  }
  return range;
}

}  // namespace

Range allocate_for_pinning(std::uint64_t bytes) {
  const Range range = os::reserve_addresses(bytes);
  if (::mprotect(range.data(), bytes, PROT_READ | PROT_WRITE) != 0) {
    const int error = errno;
    ::munmap(range.data(), bytes);
    os::throw_errno("allocate a staging buffer", error);
  }
  ::madvise(range.data(), bytes, MADV_HUGEPAGE);
  ::madvise(range.data(), bytes, MADV_DONTFORK);
  return range;
}

StagingBuffer::StagingBuffer(Backend& backend)
    : backend_(backend),
      events_{Event(backend), Event(backend)},
      stream_(backend.streams().create()),
      memory_(allocate_pinned(backend, 2 * buffer_bytes)) {}

StagingBuffer::Borrowed StagingBuffer::borrow(Backend& backend) {
  IdleBuffers& idle = os::process_wide<IdleBuffers>();
  {
    const std::lock_guard lock(idle.mutex);
    if (auto& buffers = idle.by_backend[&backend]; !buffers.empty()) {
      Borrowed staging(buffers.back().release());
      buffers.pop_back();
      return staging;
    }
  }
  return Borrowed(new StagingBuffer(backend));
}

void StagingBuffer::GiveBack::operator()(StagingBuffer* staging) const noexcept {
  // After an error, copies may still be on their way. The next user waits for these marks.
  for (Event& event : staging->events_) {
    try {
      event.record(staging->stream_);
    } catch (const Error&) {
      // The next use of the staging buffer reports it.
    }
  }
  IdleBuffers& idle = os::process_wide<IdleBuffers>();
  const std::lock_guard lock(idle.mutex);
  idle.by_backend[&staging->backend_].emplace_back(staging);
}

}  // namespace tensorshm
