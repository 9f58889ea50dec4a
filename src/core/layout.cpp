#include "core/layout.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace tensorshm {
namespace {

/// The memory of a slot, and of those that are tied to it.
struct Block {
  std::uint64_t begin = max_memory_bytes;
  std::uint64_t end = 0;
  std::optional<std::uint64_t> offset{};  ///< In its region.

  void cover(std::uint64_t start, std::uint64_t bytes) {
    begin = std::min(begin, start);
    end = std::max(end, start + bytes);
  }
};

}  // namespace

Manifest lay_out(std::span<const Slot> slots, std::uint64_t segment_bytes) {
  check_tensor_count(slots.size());
  std::map<Placement, std::uint32_t> region_of;
  for (const Slot& slot : slots) region_of.try_emplace(slot.placement);

  Manifest manifest;
  std::vector<Region>& regions = manifest.summary.regions;
  for (auto& [placement, region] : region_of) {
    region = static_cast<std::uint32_t>(regions.size());
    regions.push_back({.kind = placement.kind,
                       .device_uuid = placement.device_uuid,
                       .segment_bytes = round_up(segment_bytes, placement.granularity_bytes)});
  }

  std::vector<Block> blocks(slots.size());
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = slots[i];
    check_key(slot.key);
    const std::uint64_t bytes = in_context([&] { return "tensor " + quote(slot.key); },
                                           [&] { return checked_bytes(slot.shape, slot.dtype); });
    Block& block = blocks[slot.tied_to.value_or(i)];
    if (slot.view_offset) {
      manifest.add(slot.key, slot.dtype, slot.shape, slot.strides, region_of[slot.placement]);
      block.cover(*slot.view_offset, reach_bytes(slot.shape, slot.strides, slot.dtype));
      manifest.summary.copied = false;
    } else {
      manifest.add(slot.key, slot.dtype, slot.shape, stored_strides(slot.shape, slot.strides),
                   region_of[slot.placement]);
      block.cover(0, bytes);
    }
  }
  manifest.sort_keys();

  for (const std::uint32_t position : manifest.sorted()) {
    const Slot& slot = slots[position];
    if (is_empty(slot.shape)) continue;
    Block& block = blocks[slot.tied_to.value_or(position)];
    if (!block.offset) {
      Region& region = regions[manifest.row(position).region];
      block.offset = round_up(region.bytes, tensor_alignment_bytes);
      region.bytes = *block.offset + block.end;
      manifest.summary.nbytes += block.end - block.begin;
      if (manifest.summary.nbytes > max_memory_bytes / 2) {
        fail<OutOfMemory>("the tensors are too large for any memory; check their shapes");
      }
    }
    manifest.set_offset(position, *block.offset + slot.view_offset.value_or(0));
  }
  for (const auto& [placement, region] : region_of) {
    regions[region].bytes = round_up(regions[region].bytes, placement.granularity_bytes);
  }
  return manifest;
}

void check_specs(const NamedSpecs& specs) {
  check_tensor_count(specs.size());
  for (const auto& [key, spec] : specs) {
    in_context([&key = key] { return "tensor " + quote(key); },
               [&spec = spec] { check_spec(spec); });
  }
}

void check_views(const NamedViews& tensors) {
  check_tensor_count(tensors.size());
  for (const auto& [key, view] : tensors) {
    in_context([&key = key] { return "tensor " + quote(key); },
               [&view = view] { checked_bytes(view); });
  }
}

std::vector<std::optional<std::size_t>> find_ties(const NamedViews& tensors) {
  std::vector<const TensorView*> views;
  for (const auto& [key, view] : tensors) views.push_back(&view);
  return find_ties(views);
}

std::vector<std::optional<std::size_t>> find_ties(std::span<const TensorView* const> views) {
  using Identity = std::tuple<const void*, Device, DType, Dims, Dims>;
  std::vector<const void*> addresses(views.size());
  std::ranges::transform(views, addresses.begin(), &TensorView::data);
  std::ranges::stable_sort(addresses);  // Quicker than sort() on what is nearly in order.
  std::set<const void*> used_twice;
  for (std::size_t i = 1; i < addresses.size(); ++i) {
    if (addresses[i] == addresses[i - 1]) used_twice.insert(addresses[i]);
  }

  std::map<Identity, std::size_t> first;
  std::vector<std::optional<std::size_t>> ties(views.size());
  for (std::size_t i = 0; i < views.size(); ++i) {
    const TensorView& view = *views[i];
    if (!used_twice.contains(view.data) || is_empty(view.shape)) continue;
    Dims strides = is_row_major(view.shape, view.strides) ? Dims() : view.strides;
    const auto [found, is_new] =
        first.try_emplace({view.data, view.device, view.dtype, view.shape, std::move(strides)}, i);
    if (!is_new) ties[i] = found->second;
  }
  return ties;
}

}  // namespace tensorshm
