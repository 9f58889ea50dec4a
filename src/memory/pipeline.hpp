#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "backend/backend.hpp"
#include "tensorshm/options.hpp"

// Moves bytes between a device and anything on the host, with several threads and small pinned
// buffers. Both calls return once the bytes have arrived, and call back from many threads.

namespace tensorshm {

/// A run of bytes at its destination. Extents are sorted by offset and do not overlap.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Moves the part of extent number `extent` that starts `from` bytes into it.
using ReadPart = std::function<void(std::size_t extent, std::uint64_t from, Range out)>;
using WriteAt = std::function<void(std::uint64_t offset, std::span<const std::byte> bytes)>;
/// For each extent, where its bytes are on a device. Nothing may be writing them.
using Sources = std::span<const void* const>;

/// Gives a fresh mapping on the host as many huge pages as fit and can be had.
void make_huge_pages(Range range);

/// Fills the extents of `base`, which is memory of `target`. Alignment padding between them may be
/// zeroed too.
void upload(Backend& target, std::byte* base, std::span<const Extent> extents, const ReadPart& read,
            const Progress& progress = {});

void download(Backend& source, Sources sources, std::span<const Extent> extents,
              const WriteAt& write);
/// The same into `base`, a fresh mapping on the host.
void download(Backend& source, Sources sources, std::span<const Extent> extents, std::byte* base);

}  // namespace tensorshm
