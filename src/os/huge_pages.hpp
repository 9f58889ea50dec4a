#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

// A memfd gets small pages unless the whole host is set up otherwise, and threads queue up to make
// them. Since Linux 6.1, a process can ask for a huge page in their place, whatever the settings.

namespace tensorshm::os {

inline constexpr std::uint64_t huge_page_bytes = 2 << 20;

/// Addresses with nothing in them. They start at a huge page's boundary if they can hold one.
std::span<std::byte> reserve_addresses(std::uint64_t bytes);

/// Makes the part of a mapped memfd that starts at `page`, a boundary, one huge page with the same
/// content. Gives 0, or the kernel's reason for refusing.
int make_huge_page(const std::byte* page) noexcept;

/// Whether this process gets one now: 0, or the kernel's reason.
int try_huge_page();

/// Gives pages to fresh, writable mappings of memfds, for the threads of one transfer. It stops
/// asking for huge ones if the kernel mostly refuses them, or takes long to find them.
class PageSupply {
 public:
  /// Faults in `range`, which is quicker in one call than page by page. A huge page is made only if
  /// `range` touches all of its small ones, so it never takes more memory than they would.
  void populate(std::span<std::byte> range);

 private:
  std::atomic<unsigned> tries_{0};
  std::atomic<unsigned> bad_tries_{0};
};

}  // namespace tensorshm::os
