#include "memory/mapping.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <iterator>
#include <map>

#include "backend/devices.hpp"
#include "memory/publications.hpp"
#include "memory/release.hpp"
#include "memory/shared_table.hpp"
#include "os/lease.hpp"

namespace tensorshm {
namespace {

using MappingTable = SharedTable<std::pair<Id, Access>, Mapping>;

/// The start and size of every Mapping. A forked child keeps it, as it keeps the host's mappings,
/// so os::block_fork() is its lock.
std::multimap<const std::byte*, std::size_t>& mapped_ranges() {
  static auto* const ranges = new std::multimap<const std::byte*, std::size_t>;
  return *ranges;
}

}  // namespace

bool is_in_a_mapping(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto lock = os::block_fork();
  const auto after = mapped_ranges().upper_bound(byte);
  return after != mapped_ranges().begin() &&
         byte < std::prev(after)->first + std::prev(after)->second;
}

Mapping::Mapping(Backend& backend, const Region& region)
    : backend_(backend), region_(region), absent_in_children_(backend.device().is_gpu()) {
  if (region.raw) {
    range_ = raw_.emplace(backend, *region.raw).range();
    if (range_.size() < region.bytes)
      throw FormatError("an allocation is smaller than its manifest says");
  } else if (region.bytes != 0) {
    range_ = backend.memory().reserve(region.bytes);
  }
  const auto lock = os::block_fork();
  mapped_ranges().emplace(range_.data(), range_.size());
}

Mapping::~Mapping() {
  {
    const auto lock = os::block_fork();
    mapped_ranges().erase(mapped_ranges().find(range_.data()));
  }
  // The child may have put something else at these addresses.
  if (raw_ || range_.empty() || !present()) return;
  for (std::size_t i = 0; i < mapped_segments_; ++i) backend_.memory().unmap(segment(i));
  backend_.memory().unreserve(range_);
}

Range Mapping::segment(std::size_t index) const {
  const std::uint64_t start = index * region_.segment_bytes;
  return range_.subspan(start, std::min(region_.segment_bytes, region_.bytes - start));
}

// The token makes it last as a segment does, though no longer than this process.
std::shared_ptr<Mapping> Mapping::create_raw(Backend& backend, Region& region,
                                             std::vector<os::Fd>& segments) {
  release_unheld_publications();
  finish_releases(os::Deadline(std::chrono::milliseconds(5)));  // Or old ones pile up in a loop.
  const auto memory = std::make_shared<RawMapping>(backend, region.bytes);
  os::Fd token = os::make_sealed_memfd("tensorshm-token", "raw");
  os::Fd lease = os::take_lease(token, 0);
  region.raw = memory->handle();
  region.has_token = true;
  std::shared_ptr<Mapping> mapping(new Mapping(backend, region));
  const auto let_go = [&backend, kept = memory](void* /*nothing*/) mutable {
    release_after_work({&backend}, {}, std::move(kept));
  };
  keep_while_leased(std::move(token), {nullptr, let_go}, {});
  mapping->fill({&lease, 1}, Access::write);
  segments.push_back(std::move(lease));
  return mapping;
}

std::shared_ptr<Mapping> Mapping::create(Backend& backend, Region& region,
                                         std::vector<os::Fd>& segments) {
  const auto attempt = [&] {
    if (region.bytes != 0 && !backend.memory().can_export())
      return create_raw(backend, region, segments);
    backend.memory().check_room(region.bytes);
    std::shared_ptr<Mapping> mapping(new Mapping(backend, region));
    mapping->absent_in_children_ = true;
    std::vector<os::Fd> made;
    for (std::size_t& done = mapping->mapped_segments_; done < region.segment_count(); ++done) {
      made.push_back(backend.memory().create(mapping->segment(done)));
    }
    if (!made.empty()) backend.memory().grant(mapping->range_, Access::write);
    std::ranges::move(made, std::back_inserter(segments));
    return mapping;
  };
  try {
    return attempt();
  } catch (const OutOfMemory&) {
    // What this process has just dropped may be all that is missing.
    finish_releases();
    if (!backend.memory().can_export()) {
      release_unheld_publications();
      finish_releases();
    }
    return attempt();
  }
}

std::pair<std::vector<std::shared_ptr<Mapping>>, std::vector<std::vector<os::Fd>>> create_all(
    std::span<Region> regions) {
  std::vector<std::vector<os::Fd>> segments;
  std::vector<std::shared_ptr<Mapping>> mappings;
  for (Region& region : regions)
    mappings.push_back(Mapping::create(backend_for(region), region, segments.emplace_back()));
  return {std::move(mappings), std::move(segments)};
}

std::shared_ptr<Mapping> Mapping::open(Backend& backend, const Region& region,
                                       std::span<const os::Fd> segments, Access access) {
  if (access == Access::copy_on_write && backend.device().is_gpu()) access = Access::read;
  const auto make = [&] {
    std::shared_ptr<Mapping> mapping = reserve(backend, region);
    mapping->fill(segments, access);
    return mapping;
  };
  // Private pages from one version would hide a later one that lies in the same segment.
  if (access == Access::copy_on_write) return make();
  return os::process_wide<MappingTable>().find_or_make({region.id, access}, make);
}

std::shared_ptr<Mapping> Mapping::reserve(Backend& backend, const Region& region) {
  return std::shared_ptr<Mapping>(new Mapping(backend, region));
}

void Mapping::fill(std::span<const os::Fd> segments, Access access) {
  if (raw_) {
    if (segments.empty()) return;
    token_ = os::MappedFile(segments[0]);
    return token_.keep_from_children();
  }
  vacate();
  for (; mapped_segments_ < segments.size(); ++mapped_segments_) {
    backend_.memory().map(segment(mapped_segments_), segments[mapped_segments_], access);
  }
  if (!segments.empty()) backend_.memory().grant(range_, access);
}

void Mapping::fill_without_children(std::span<const os::Fd> segments, Access access) {
  const auto lock = os::block_fork();
  fill(segments, access);
  if (has_host_memory()) ::madvise(range_.data(), range_.size(), MADV_DONTFORK);
}

void Mapping::vacate() noexcept {
  while (mapped_segments_ > 0) backend_.memory().vacate(segment(--mapped_segments_));
}

void Mapping::seal(const std::shared_ptr<Mapping>& mapping, std::span<const os::Fd> segments,
                   bool writable) {
  for (std::size_t i = 0; i < segments.size(); ++i) {
    mapping->backend_.memory().seal(mapping->segment(i), segments[i], writable);
  }
  if (!writable && mapping->mapped_segments_ != 0)
    mapping->backend_.memory().grant(mapping->range_, Access::read);
  mapping->absent_in_children_ = mapping->backend_.device().is_gpu();
  // On the host, the draft's tensors can still write to private copies, which readers must not see.
  if (!writable && !mapping->backend_.device().is_gpu()) return;
  os::process_wide<MappingTable>().find_or_make(
      {mapping->region_.id, writable ? Access::write : Access::read}, [&] { return mapping; });
}

}  // namespace tensorshm
