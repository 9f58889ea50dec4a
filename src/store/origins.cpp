#include "store/origins.hpp"

#include <algorithm>

#include "backend/devices.hpp"
#include "core/text.hpp"
#include "memory/raw.hpp"
#include "os/process.hpp"

namespace tensorshm {

MemoryOrigin OriginFinder::find(const TensorView& view) {
  const auto* begin = static_cast<const std::byte*>(view.data);
  const std::uint64_t bytes = reach_bytes(view.shape, view.strides, view.dtype);
  auto pool = detail::PoolCore::find(begin);
  // Entries come first: keeping the tensor of an entry would keep that whole version as well.
  if (auto origin = find_in_entries(begin, begin + bytes, pool.has_value()))
    return std::move(*origin);
  if (pool) {
    const auto offset = static_cast<std::uint64_t>(begin - pool->segment->mapping->range().data());
    return {pool->segment->region, offset, std::move(pool)};
  }
  if (view.device.is_gpu()) return find_raw(view, bytes);
  fail<Unsupported>(
      "its memory comes from the host's ordinary allocator (malloc, as in NumPy and PyTorch), an "
      "uncommitted draft, a follower, a message or a parent process; allocate it with "
      "tensorshm.Pool, or let it be copied");
}

const OriginFinder::Span* OriginFinder::find_span(Candidate& candidate, const std::byte* begin,
                                                  const std::byte* end) {
  std::vector<Span>& spans = candidate.tensors;
  if (spans.empty()) {
    const Manifest& manifest = candidate.version->manifest;
    for (std::size_t i = 0; i < manifest.size(); ++i) {
      const Manifest::Row& row = manifest.row(i);
      const std::byte* start = candidate.version->mappings[row.region]->range().data() + row.offset;
      spans.push_back(
          {start, start + reach_bytes(manifest.shape(i), manifest.strides(i), row.dtype), i});
    }
    std::ranges::sort(spans, {}, [](const Span& span) {
      return std::pair(span.begin, ~reinterpret_cast<std::uintptr_t>(span.end));
    });
    // Of tensors inside one another, only the outer one is needed. Then the ends rise too.
    const std::byte* covered = nullptr;
    std::erase_if(spans, [&](const Span& span) {
      return span.end <= std::exchange(covered, std::max(covered, span.end));
    });
  }
  const auto after = std::ranges::upper_bound(spans, begin, {}, &Span::begin);
  return after != spans.begin() && end <= std::prev(after)->end ? &*std::prev(after) : nullptr;
}

std::optional<MemoryOrigin> OriginFinder::find_in_entries(const std::byte* begin,
                                                          const std::byte* end,
                                                          bool has_own_claim) {
  const Candidate* nameless = nullptr;
  for (const auto& held : held_versions_near(begin)) {
    Candidate& candidate = candidates_.try_emplace(held.get(), Candidate{held}).first->second;
    const MappedVersion& version = *candidate.version;
    const bool is_near = std::ranges::any_of(version.mappings, [&](const auto& it) {
      return it->range().data() <= begin && begin < it->range().data() + it->range().size();
    });
    const Span* span = is_near ? find_span(candidate, begin, end) : nullptr;
    if (span == nullptr) continue;
    const std::uint32_t index = version.manifest.row(span->position).region;
    const Region& region = version.manifest.summary.regions[index];
    if (!is_named(candidate)) {
      if (!has_own_claim && (!region.raw || exporter_of(*region.raw) == nullptr))
        nameless = &candidate;
      continue;
    }
    if (region.kind == DeviceKind::cpu && !version.writable &&
        os::has_private_pages({begin, end}).value_or(false)) {
      fail<Unsupported>("this process has written to its private copy of {}; let it be copied",
                        quote(version.name));
    }
    const auto offset = static_cast<std::uint64_t>(begin - version.mappings[index]->range().data());
    return MemoryOrigin{
        region, offset, {}, candidate.version, version.manifest.lender(span->position)};
  }
  if (nameless == nullptr) return std::nullopt;
  fail<Unsupported>(
      "its memory is a version of {} that does not have that name in this store now; let it be "
      "copied",
      quote(nameless->version->name));
}

bool OriginFinder::is_named(Candidate& candidate) {
  if (!candidate.named) {
    const protocol::Stat request{candidate.version->name};
    candidate.named = client_.call(request).body.id == candidate.version->manifest.summary.id;
  }
  return *candidate.named;
}

MemoryOrigin OriginFinder::find_raw(const TensorView& view, std::uint64_t bytes) {
  Backend& backend = backend_for(view.device);
  const RawAllocation allocation = export_raw(backend, view.data);
  const std::uint64_t offset = offset_in(allocation, view.data, bytes);
  const std::uint64_t size = allocation.range.size();
  const auto [known, is_new] = raw_ids_.try_emplace(allocation.handle);
  if (is_new) known->second = os::random_id();
  return {{known->second, backend.device().kind, backend.uuid(), size, size, allocation.handle},
          offset};
}

}  // namespace tensorshm
