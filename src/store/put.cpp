// The ways in from memory: put and create.

#include "backend/devices.hpp"
#include "memory/copy.hpp"
#include "store/draft.hpp"

namespace tensorshm {
namespace {

/// For each region, the tensors to copy into it, by offset.
std::vector<std::vector<Piece>> plan_pieces(const Manifest& manifest, const NamedViews& tensors,
                                            std::span<const Slot> slots) {
  std::vector<std::vector<Piece>> pieces(manifest.summary.regions.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorView& view = tensors[i].second;
    const std::uint64_t bytes = checked_bytes(view);
    if (bytes == 0 || slots[i].tied_to) continue;
    const Manifest::Row& row = manifest.row(i);
    pieces[row.region].push_back({{row.offset, bytes}, &view, is_dense(view.shape, view.strides)});
  }
  for (std::vector<Piece>& list : pieces) {
    std::ranges::sort(list, {}, [](const Piece& piece) { return piece.to.offset; });
  }
  return pieces;
}

}  // namespace

Unpublished Unpublished::copy_of(const Store& store, StreamRef stream, std::string_view name,
                                 const NamedViews& tensors, const PutOptions& options) {
  check_views(tensors);
  const std::vector<std::optional<std::size_t>> ties = find_ties(tensors);
  std::vector<Slot> slots;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [key, view] = tensors[i];
    slots.push_back({key, view.dtype, view.shape, view.strides,
                     backend_for(options.device.value_or(view.device)).placement(), ties[i]});
  }

  Unpublished draft(store, name, slots, options);
  const MappedVersion& version = *draft.version();
  const auto pieces = plan_pieces(version.manifest, tensors, slots);
  for (std::size_t region = 0; region < pieces.size(); ++region) {
    const Mapping& mapping = *version.mappings[region];
    copy_to_memory(stream, pieces[region], mapping.backend(), mapping.range().data());
  }
  return draft;
}

std::uint64_t Store::put(StreamRef stream, std::string_view name, const NamedViews& tensors,
                         const PutOptions& options) const {
  return Unpublished::copy_of(*this, stream, name, tensors, options).publish_and_unmap();
}

Draft Store::create(std::string_view name, const NamedSpecs& specs,
                    const PutOptions& options) const {
  check_specs(specs);
  const Placement placement = backend_or_default(options.device).placement();
  std::vector<Slot> slots;
  for (const auto& [key, spec] : specs) {
    slots.push_back({key, spec.dtype, spec.shape, spec.strides, placement});
  }
  return create_slots(*this, name, slots, options);
}

}  // namespace tensorshm
