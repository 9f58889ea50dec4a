#include "os/huge_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "os/memfd.hpp"
#include "os/system_error.hpp"
#include "os/wait.hpp"

namespace tensorshm::os {
namespace {

// Older headers lack these, and older kernels refuse them.
constexpr int populate_read = 22;
constexpr int populate_write = 23;
constexpr int collapse = 25;

int advise(std::uintptr_t start, std::uint64_t bytes, int advice) {
  return ::madvise(reinterpret_cast<void*>(start), bytes, advice) == 0 ? 0 : errno;
}

std::uintptr_t align_up(std::uintptr_t address, std::uint64_t alignment) {
  return (address + alignment - 1) & ~(alignment - 1);
}

}  // namespace

std::span<std::byte> reserve_addresses(std::uint64_t bytes) {
  const std::uint64_t padding = bytes < huge_page_bytes ? 0 : huge_page_bytes;
  auto* const base = static_cast<std::byte*>(::mmap(
      nullptr, bytes + padding, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (base == MAP_FAILED) throw_errno("reserve addresses for host memory");
  if (padding == 0) return {base, bytes};
  const auto address = reinterpret_cast<std::uintptr_t>(base);
  const std::uint64_t before = align_up(address, huge_page_bytes) - address;
  if (before != 0) ::munmap(base, before);
  ::munmap(base + before + align_up(bytes, ::getpagesize()), padding - before);
  return {base + before, bytes};
}

int make_huge_page(const std::byte* page) noexcept {
  const auto start = reinterpret_cast<std::uintptr_t>(page);
  advise(start, 1, populate_read);  // The kernel does not collapse a hole.
  return advise(start, huge_page_bytes, collapse);
}

int try_huge_page() {
  const Fd memfd = make_memfd("tensorshm-trial", huge_page_bytes);
  std::byte* const page = reserve_addresses(huge_page_bytes).data();
  const bool is_mapped =
      ::mmap(page, huge_page_bytes, PROT_READ, MAP_SHARED | MAP_FIXED, memfd.get(), 0) == page;
  const int refusal = is_mapped ? make_huge_page(page) : errno;
  ::munmap(page, huge_page_bytes);
  return refusal;
}

void PageSupply::populate(std::span<std::byte> range) {
  // Small pages take about as long when sixteen threads make them at once.
  constexpr std::chrono::milliseconds too_long{10};
  constexpr unsigned least_tries = 32;
  const auto page_bytes = static_cast<std::uintptr_t>(::getpagesize());
  const auto address = reinterpret_cast<std::uintptr_t>(range.data());
  const std::uintptr_t begin = address - address % page_bytes;
  const std::uintptr_t end = align_up(address + range.size(), page_bytes);
  for (std::uintptr_t page = align_up(begin, huge_page_bytes); page + huge_page_bytes <= end;
       page += huge_page_bytes) {
    if (tries_ >= least_tries && 2 * bad_tries_ > tries_) break;
    const Clock::time_point start = Clock::now();
    const int refusal = make_huge_page(reinterpret_cast<std::byte*>(page));
    bad_tries_ += refusal != 0 || Clock::now() - start > too_long ? 1 : 0;
    ++tries_;
  }
  advise(begin, end - begin, populate_write);
}

}  // namespace tensorshm::os
