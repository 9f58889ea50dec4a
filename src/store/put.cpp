// The ways in from memory: put and create.

#include <deque>

#include "backend/devices.hpp"
#include "core/views.hpp"
#include "memory/copy.hpp"
#include "store/draft.hpp"

namespace tensorshm {
namespace {

/// The widest dtype's size. A block that starts this well aligned keeps each of its views aligned.
constexpr std::uintptr_t view_alignment_bytes = 16;

/// For each region, the tensors and groups to copy into it, by offset.
std::vector<std::vector<Piece>> plan_pieces(const Manifest& manifest, const NamedViews& tensors,
                                            std::span<const Slot> slots,
                                            std::span<const ViewGroup> groups) {
  std::vector<std::vector<Piece>> pieces(manifest.summary.regions.size());
  const auto add = [&](std::size_t position, const TensorView& view) {
    const Manifest::Row& row = manifest.row(position);
    if (const std::uint64_t bytes = checked_bytes(view); bytes != 0)
      pieces[row.region].push_back(
          {{row.offset, bytes}, &view, is_dense(view.shape, view.strides)});
  };
  for (const std::size_t i : manifest.sorted()) {
    if (!slots[i].tied_to && !slots[i].view_offset) add(i, tensors[i].second);
  }
  for (const ViewGroup& group : groups) add(group.members[0], group.bytes);
  for (std::vector<Piece>& list : pieces) {
    const auto offset_of = [](const Piece& piece) { return piece.to.offset; };
    if (!std::ranges::is_sorted(list, {}, offset_of)) std::ranges::sort(list, {}, offset_of);
  }
  return pieces;
}

/// The slots borrow their strides from `strides`.
void make_views(const ViewGroup& group, const NamedViews& tensors, std::span<Slot> slots,
                std::deque<Dims>& strides) {
  const std::size_t first = group.members[0];
  const std::uintptr_t start =
      reinterpret_cast<std::uintptr_t>(group.bytes.data) & ~(view_alignment_bytes - 1);
  for (const std::size_t member : group.members) {
    const TensorView& view = tensors[member].second;
    Dims& kept =
        strides.emplace_back(view.strides.empty() ? row_major_strides(view.shape) : view.strides);
    std::ranges::replace_if(kept, [](std::int64_t stride) { return stride < 0; }, 1);
    Slot& slot = slots[member];
    slot.strides = kept;
    slot.placement = slots[first].placement;
    slot.tied_to = member == first ? std::nullopt : std::optional(first);
    slot.view_offset = reinterpret_cast<std::uintptr_t>(view.data) - start;
  }
}

}  // namespace

Unpublished Unpublished::copy_of(const Store& store, StreamRef stream, std::string_view name,
                                 const NamedViews& tensors, const PutOptions& options,
                                 const PutDetails& details, Lifetime lifetime) {
  check_views(tensors);
  const std::vector<std::optional<std::size_t>> ties = find_ties(tensors);
  std::vector<Slot> slots;
  slots.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [key, view] = tensors[i];
    const Device device = details.devices.empty() ? options.device.value_or(view.device)
                                                  : details.devices.at(ties[i].value_or(i));
    slots.push_back(
        {key, view.dtype, view.shape, view.strides, backend_for(device).placement(), ties[i]});
  }
  std::vector<ViewGroup> groups;
  if (options.keep_views) groups = group_views(tensors, details.storages);
  std::deque<Dims> strides;
  for (const ViewGroup& group : groups) make_views(group, tensors, slots, strides);

  Unpublished draft(store, name, lay_out(slots), options, lifetime);
  draft.set_mark(details.mark);
  const MappedVersion& version = *draft.version();
  const auto pieces = plan_pieces(version.manifest, tensors, slots, groups);
  for (std::size_t region = 0; region < pieces.size(); ++region) {
    const Mapping& mapping = *version.mappings[region];
    copy_to_memory(stream, pieces[region], mapping.backend(), mapping.range().data());
  }
  return draft;
}

std::uint64_t put_with(const Store& store, StreamRef stream, std::string_view name,
                       const NamedViews& tensors, const PutOptions& options,
                       const PutDetails& details) {
  return Unpublished::copy_of(store, stream, name, tensors, options, details).publish_and_unmap();
}

Draft create_copy(const Store& store, std::string_view name, const NamedViews& tensors,
                  const PutOptions& options, const PutDetails& details) {
  return detail::DraftState::make_draft(Unpublished::copy_of(store, {}, name, tensors, options,
                                                             details, Unpublished::Lifetime::draft),
                                        true);
}

std::uint64_t Store::put(StreamRef stream, std::string_view name, const NamedViews& tensors,
                         const PutOptions& options) const {
  return put_with(*this, stream, name, tensors, options, {});
}

Draft Store::create(std::string_view name, const NamedSpecs& specs,
                    const PutOptions& options) const {
  check_specs(specs);
  const Placement placement = backend_or_default(options.device).placement();
  std::vector<Slot> slots;
  for (const auto& [key, spec] : specs) {
    slots.push_back({key, spec.dtype, spec.shape, spec.strides, placement});
  }
  Unpublished draft(*this, name, lay_out(slots), options, Unpublished::Lifetime::draft);
  for (const auto& mapping : draft.version()->mappings) {
    if (mapping->has_host_memory()) make_huge_pages(mapping->range());
  }
  draft.allocate_host_pages();
  return detail::DraftState::make_draft(std::move(draft));
}

}  // namespace tensorshm
