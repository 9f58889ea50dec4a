#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "core/manifest.hpp"
#include "memory/raw.hpp"
#include "os/memfd.hpp"

namespace tensorshm {

/// A region's segments, mapped end to end in one reservation. Destroying it unmaps at once, so one
/// that GPU work may still use must go through release_after_work().
class Mapping {
 public:
  /// Allocates the region's segments, maps them for writing, and appends their descriptors. On a
  /// device that cannot export them, the region gets a raw handle and a token.
  static std::shared_ptr<Mapping> create(Backend& backend, Region& region,
                                         std::vector<os::Fd>& segments);

  /// The process's one mapping of the region with this access, made if there is none. A
  /// copy-on-write one is always new.
  static std::shared_ptr<Mapping> open(Backend& backend, const Region& region,
                                       std::span<const os::Fd> segments, Access access);

  /// Addresses of the caller's own, with nothing in them until fill().
  static std::shared_ptr<Mapping> reserve(Backend& backend, const Region& region);
  /// Maps segments in the place of those that were there. Neither of these waits for queued work.
  void fill(std::span<const os::Fd> segments, Access access);
  void vacate() noexcept;
  /// As fill(), but a forked child does not get the segments, which on a GPU it never does.
  void fill_without_children(std::span<const os::Fd> segments, Access access);

  /// Ends the writing of a mapping from create(), and lets open() share it where it can.
  static void seal(const std::shared_ptr<Mapping>& mapping, std::span<const os::Fd> segments,
                   bool writable);

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  Backend& backend() const { return backend_; }
  Range range() const { return range_; }
  bool has_gpu_memory() const { return backend_.device().is_gpu() && !range_.empty(); }
  /// A forked child can go on reading it, and so goes on holding it.
  bool has_host_memory() const { return !backend_.device().is_gpu() && !range_.empty(); }
  /// False in a forked child, for GPU memory and for drafts.
  bool present() const { return !absent_in_children_ || !stamp_.inherited(); }

 private:
  Mapping(Backend& backend, const Region& region);
  static std::shared_ptr<Mapping> create_raw(Backend& backend, Region& region,
                                             std::vector<os::Fd>& segments);
  Range segment(std::size_t index) const;

  Backend& backend_;
  Region region_;
  os::MappedFile token_;  // It outlives the handle.
  std::optional<RawMapping> raw_;
  Range range_;
  std::size_t mapped_segments_ = 0;
  std::atomic<bool> absent_in_children_;
  os::ForkStamp stamp_;
};

/// Mapping::create() for each region, or for none: the mappings, and each one's segments.
std::pair<std::vector<std::shared_ptr<Mapping>>, std::vector<std::vector<os::Fd>>> create_all(
    std::span<Region> regions);

/// Whether it is memory of an entry, a follower, a draft, a channel, a group or a pool.
TENSORSHM_API bool is_in_a_mapping(const void* address);

}  // namespace tensorshm
