#include "core/manifest.hpp"

#include <algorithm>
#include <numeric>

#include "core/codec.hpp"
#include "core/dtype.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace tensorshm {
namespace {

constexpr std::array<char, 8> manifest_magic{'T', 'S', 'H', 'M', 'M', 'A', 'N', 'I'};

std::string bad_manifest() { return "cannot read the entry's manifest"; }

std::uint32_t take_format(Decoder& in) {
  if (in.take<std::array<char, 8>>() != manifest_magic) fail<FormatError>("it is not a manifest");
  return in.take<std::uint32_t>();
}

ManifestSummary take_summary(Decoder& in) {
  const std::uint32_t format = take_format(in);
  if (format < first_manifest_format || format > newest_manifest_format) {
    fail<Unsupported>("it has format {} and this library reads format {}; upgrade tensorshm here",
                      format, newest_manifest_format);
  }
  auto summary = in.take<ManifestSummary>();
  for (const Region& region : summary.regions) {
    if (region.kind > DeviceKind::hip || region.segment_bytes == 0 ||
        region.bytes > max_memory_bytes || (region.raw && region.bytes == 0)) {
      fail<FormatError>("it describes an impossible region");
    }
  }
  return summary;
}

}  // namespace

Id ManifestSummary::own_region_id(std::size_t region) const {
  Id result = id;
  result.back() ^= static_cast<Id::value_type>(region + 1);
  return result;
}

void Manifest::add(std::string_view key, DType dtype, DimSpan shape, DimSpan strides,
                   std::uint32_t region) {
  rows_.push_back({.key_at = keys_.size(),
                   .dims_at = static_cast<std::uint32_t>(dims_.size()),
                   .region = region,
                   .key_bytes = static_cast<std::uint16_t>(key.size()),
                   .dtype = dtype,
                   .ndim = static_cast<std::uint8_t>(shape.size())});
  keys_ += key;
  dims_.insert(dims_.end(), shape.begin(), shape.end());
  dims_.insert(dims_.end(), strides.begin(), strides.end());
  summary.tensor_count = rows_.size();
}

void Manifest::set_lender(std::size_t position, const Id& lender) {
  std::vector<Id>& lenders = summary.lenders;
  const auto index =
      static_cast<std::uint32_t>(std::ranges::find(lenders, lender) - lenders.begin());
  if (index == lenders.size()) lenders.push_back(lender);
  rows_[position].lender = index + 1;
}

void Manifest::sort_keys() {
  const auto key_of = [this](std::uint32_t position) { return key(position); };
  sorted_.resize(rows_.size());
  std::iota(sorted_.begin(), sorted_.end(), 0);
  std::ranges::stable_sort(sorted_, {}, key_of);  // Keys mostly come in sorted runs.
  if (const auto twice = std::ranges::adjacent_find(sorted_, {}, key_of); twice != sorted_.end()) {
    fail<InvalidArgument>("the key {} is given twice", quote(key(*twice)));
  }
}

std::optional<std::size_t> Manifest::find(std::string_view wanted) const {
  const auto found = std::ranges::lower_bound(
      sorted_, wanted, {}, [this](std::uint32_t position) { return key(position); });
  if (found == sorted_.end() || key(*found) != wanted) return std::nullopt;
  return *found;
}

std::vector<std::uint64_t> Manifest::used_bytes() const {
  std::vector<std::uint64_t> ends(summary.regions.size());
  for (std::size_t i = 0; i < size(); ++i) {
    const Row& row = rows_[i];
    ends[row.region] =
        std::max(ends[row.region], row.offset + reach_bytes(shape(i), strides(i), row.dtype));
  }
  return ends;
}

std::string Manifest::encode() const {
  Encoder out;
  out.put(manifest_magic);
  out.put(first_manifest_format);
  out.put(summary);
  out.put(rows_);
  out.put(dims_);
  out.put(sorted_);
  out.put(keys_);
  return out.take();
}

std::uint64_t Manifest::encoded_bytes() const {
  return format_end + Encoder::of(summary).size() + 4 * sizeof(std::uint64_t) +
         std::span(rows_).size_bytes() + std::span(dims_).size_bytes() +
         std::span(sorted_).size_bytes() + keys_.size();
}

bool Manifest::row_is_sound(std::size_t position) const {
  const Row& row = rows_[position];
  if (row.region >= summary.regions.size() || row.lender > summary.lenders.size() ||
      row.ndim > max_dimensions || static_cast<std::size_t>(row.dtype) >= all_dtypes().size() ||
      row.key_at > keys_.size() || row.key_bytes > keys_.size() - row.key_at ||
      std::size_t{row.dims_at} + std::size_t{2} * row.ndim > dims_.size() ||
      sorted_[position] >= rows_.size()) {
    return false;
  }
  const std::uint64_t item_bytes = element_bytes(row.dtype);
  // As in checked_bytes(), zeros are left out, so that no product of the sizes can overflow.
  std::uint64_t dense_bytes = item_bytes;
  std::uint64_t end = 1;  // One past the furthest element.
  bool empty = false;
  for (std::size_t axis = 0; axis < row.ndim; ++axis) {
    const std::int64_t extent = std::max<std::int64_t>(shape(position)[axis], 1);
    const std::int64_t stride = strides(position)[axis];
    std::uint64_t reach = 0;
    if (shape(position)[axis] < 0 || stride < 0 ||
        __builtin_mul_overflow(dense_bytes, extent, &dense_bytes) ||
        __builtin_mul_overflow(extent - 1, stride, &reach) ||
        __builtin_add_overflow(end, reach, &end)) {
      return false;
    }
    empty = empty || shape(position)[axis] == 0;
  }
  const std::uint64_t region_bytes = summary.regions[row.region].bytes;
  const bool aligned = (row.offset & (item_bytes - 1)) == 0;  // Each size is a power of two.
  return dense_bytes <= max_memory_bytes && aligned && row.offset <= region_bytes &&
         (empty ||
          (!__builtin_mul_overflow(end, item_bytes, &end) && end <= region_bytes - row.offset));
}

Manifest Manifest::decode(std::string_view bytes) {
  return in_context(bad_manifest, [&] {
    Decoder in(bytes);
    Manifest manifest;
    manifest.summary = take_summary(in);
    manifest.rows_ = in.take<std::vector<Row>>();
    manifest.dims_ = in.take<std::vector<std::int64_t>>();
    manifest.sorted_ = in.take<std::vector<std::uint32_t>>();
    manifest.keys_ = in.take<std::string>();
    in.expect_end();
    if (manifest.sorted_.size() != manifest.size() ||
        manifest.summary.tensor_count != manifest.size()) {
      fail<FormatError>("its tables differ in length");
    }
    for (std::size_t position = 0; position < manifest.size(); ++position) {
      if (!manifest.row_is_sound(position)) fail<FormatError>("tensor {} is malformed", position);
    }
    return manifest;
  });
}

std::uint32_t Manifest::decode_format(std::string_view bytes) {
  Decoder in(bytes);
  return take_format(in);
}

ManifestSummary Manifest::decode_summary(std::string_view bytes) {
  return in_context(bad_manifest, [&] {
    Decoder in(bytes);
    return take_summary(in);
  });
}

}  // namespace tensorshm
