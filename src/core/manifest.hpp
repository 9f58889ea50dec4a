#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/id.hpp"
#include "core/shape.hpp"
#include "tensorshm/metadata.hpp"
#include "tensorshm/raw_handle.hpp"
#include "tensorshm/tensor.hpp"

namespace tensorshm {

/// A manifest is written in the oldest format that can hold it, and every format stays readable.
inline constexpr std::uint32_t first_manifest_format = 1;
inline constexpr std::uint32_t newest_manifest_format = 1;

using ipc::RawHandle;

/// A range of addresses on one device, backed by segments laid end to end, or by a raw IPC handle.
struct Region {
  Id id{};
  DeviceKind kind = DeviceKind::cpu;
  Id device_uuid{};
  std::uint64_t bytes = 0;
  std::uint64_t segment_bytes = 0;  ///< Of every segment but the last, which may be smaller.
  std::optional<RawHandle> raw{};
  /// With a raw handle of our own making: its one descriptor is a token, and the exporter keeps the
  /// memory while anybody has that open.
  bool has_token = false;

  /// It is a framework's own allocation, and not the store's.
  bool is_foreign() const { return raw && !has_token; }
  std::size_t segment_count() const {
    if (raw) return has_token ? 1 : 0;
    return bytes == 0 ? 0 : (bytes - 1) / segment_bytes + 1;
  }
  static auto fields(auto& self) {
    return std::tie(self.id, self.kind, self.device_uuid, self.bytes, self.segment_bytes, self.raw,
                    self.has_token);
  }
};

/// The front of a manifest: all that a listing needs.
struct ManifestSummary {
  Id id{};
  bool writable = false;
  bool copied = true;  ///< In memory of its own, at offsets that follow from the specs and ties.
  std::uint64_t nbytes = 0;
  std::uint64_t tensor_count = 0;
  std::vector<Region> regions{};
  std::vector<Id> lenders{};  ///< The versions whose memory it borrows.
  Metadata metadata{};

  /// The id of a region that was allocated for this version.
  Id own_region_id(std::size_t region) const;
  /// True also for a copy with kept views, which the first release must not take for `copied`.
  bool has_own_memory() const {
    return copied || (!regions.empty() && regions[0].id == own_region_id(0));
  }

  static auto fields(auto& self) {
    return std::tie(self.id, self.writable, self.copied, self.nbytes, self.tensor_count,
                    self.regions, self.lenders, self.metadata);
  }
};

/// The table of a version's tensors. It is a few flat arrays, so that opening it costs a copy and
/// not an allocation for each tensor.
class Manifest {
 public:
  struct Row {
    std::uint64_t offset = 0;  ///< In bytes from the start of the region.
    std::uint64_t key_at = 0;
    std::uint32_t dims_at = 0;
    std::uint32_t region = 0;
    std::uint16_t key_bytes = 0;
    DType dtype = DType::uint8;
    std::uint8_t ndim = 0;
    /// Whose lease protects the memory: 0 for this version, n for `summary.lenders[n - 1]`.
    std::uint32_t lender = 0;
  };

  ManifestSummary summary;

  /// Appends a tensor at offset 0. Call sort_keys() after the last one.
  void add(std::string_view key, DType dtype, DimSpan shape, DimSpan strides, std::uint32_t region);
  /// Throws InvalidArgument if a key is there twice.
  void sort_keys();
  void set_offset(std::size_t position, std::uint64_t offset) { rows_[position].offset = offset; }

  void set_lender(std::size_t position, const Id& lender);
  const Id& lender(std::size_t position) const {
    return rows_[position].lender == 0 ? summary.id : summary.lenders[rows_[position].lender - 1];
  }

  std::size_t size() const { return rows_.size(); }
  const Row& row(std::size_t position) const { return rows_[position]; }
  std::string_view key(std::size_t position) const {
    return {keys_.data() + rows_[position].key_at, rows_[position].key_bytes};
  }
  DimSpan shape(std::size_t position) const {
    return {dims_.data() + rows_[position].dims_at, rows_[position].ndim};
  }
  DimSpan strides(std::size_t position) const {
    return {dims_.data() + rows_[position].dims_at + rows_[position].ndim, rows_[position].ndim};
  }
  /// Positions in the order of their keys.
  const std::vector<std::uint32_t>& sorted() const { return sorted_; }
  std::optional<std::size_t> find(std::string_view wanted) const;

  /// Where the last tensor of each region ends.
  std::vector<std::uint64_t> used_bytes() const;

  std::string encode() const;
  /// The size of that, at a small cost.
  std::uint64_t encoded_bytes() const;
  /// Throws FormatError unless every tensor has a possible shape and lies, aligned, inside its
  /// region. Throws Unsupported for a format from a later release.
  static Manifest decode(std::string_view bytes);
  static ManifestSummary decode_summary(std::string_view bytes);
  /// From the first `format_end` bytes. Throws FormatError if they are not a manifest's.
  static std::uint32_t decode_format(std::string_view bytes);
  static constexpr std::size_t format_end = 12;

 private:
  bool row_is_sound(std::size_t position) const;

  std::vector<Row> rows_;
  std::vector<std::int64_t> dims_;  // Each tensor's shape, then its strides.
  std::vector<std::uint32_t> sorted_;
  std::string keys_;
};

}  // namespace tensorshm
