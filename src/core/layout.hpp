#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/manifest.hpp"
#include "tensorshm/tensor.hpp"

namespace tensorshm {

inline constexpr std::uint64_t tensor_alignment_bytes = 256;

/// Mapping costs time for each segment and hardly any for each byte, so segments are large.
inline constexpr std::uint64_t entry_segment_bytes = std::uint64_t{16} << 30;

/// A device that an entry can be laid out on.
struct Placement {
  DeviceKind kind = DeviceKind::cpu;
  Id device_uuid{};
  std::uint64_t granularity_bytes = 1;

  /// One that has room for `bytes`.
  Region region(const Id& id, std::uint64_t bytes) const {
    return {id, kind, device_uuid, round_up(bytes, granularity_bytes),
            round_up(entry_segment_bytes, granularity_bytes)};
  }
  friend auto operator<=>(const Placement&, const Placement&) = default;
};

/// A tensor to lay out. It borrows its key and dimensions.
struct Slot {
  std::string_view key;
  DType dtype = DType::uint8;
  DimSpan shape;
  DimSpan strides;  ///< Kept if they are dense.
  Placement placement;
  std::optional<std::size_t> tied_to{};  ///< The untied slot whose memory this one shares.
  /// Makes it a view, with any strides, this far into a block that all who are tied to it share.
  std::optional<std::uint64_t> view_offset{};
};

/// Gives every tensor its place. Offsets follow from the sorted keys, shapes, dtypes, ties and
/// devices alone, so equal specs give equal layouts in whatever order they come. Ids are left zero.
/// Throws InvalidArgument.
Manifest lay_out(std::span<const Slot> slots, std::uint64_t segment_bytes = entry_segment_bytes);

/// These check the count and each tensor. They throw InvalidArgument, naming the key.
void check_specs(const NamedSpecs& specs);
void check_views(const NamedViews& tensors);

/// For each view, the first earlier one that is the very same tensor, if any.
std::vector<std::optional<std::size_t>> find_ties(std::span<const TensorView* const> views);
std::vector<std::optional<std::size_t>> find_ties(const NamedViews& tensors);

}  // namespace tensorshm
