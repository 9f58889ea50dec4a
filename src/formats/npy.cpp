#include "formats/npy.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "core/dtype.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"

// The header is a Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }

namespace tensorshm::formats {
namespace {

std::string_view skip_any(std::string_view text, std::string_view characters) {
  return text.substr(std::min(text.find_first_not_of(characters), text.size()));
}

/// The header from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  for (const char mark : {'\'', '"'}) {
    const std::size_t at = header.find(fmt::format("{0}{1}{0}", mark, key));
    if (at != std::string_view::npos) return skip_any(header.substr(at + key.size() + 2), ": \t");
  }
  fail<FormatError>("its header lacks '{}'", key);
}

void parse_descr(std::string_view text, StoredTensor& tensor) {
  if (!text.starts_with('\'') && !text.starts_with('"')) {
    fail<FormatError>("it holds a structured array; save each field by itself");
  }
  const std::string_view descr = text.substr(1, text.find(text[0], 1) - 1);
  const std::string_view code = skip_any(descr, "<>|=");
  if (code.starts_with('O')) fail<FormatError>("it holds pickled objects; save a numeric array");
  const DTypeInfo* type = find_dtype(&DTypeInfo::npy, code);
  if (type == nullptr) fail<FormatError>("its dtype {} is not supported", quote(descr));
  tensor.spec.dtype = type->dtype;
  tensor.big_endian = descr.starts_with('>');
}

Dims parse_shape(std::string_view text) {
  if (!text.starts_with('(')) fail<FormatError>("its shape is not a tuple");
  Dims shape;
  // Python 2 wrote "3L".
  for (text = skip_any(text.substr(1), " "); !text.starts_with(')'); text = skip_any(text, "L, ")) {
    const auto parsed =
        std::from_chars(text.data(), text.data() + text.size(), shape.emplace_back());
    if (parsed.ec != std::errc{}) fail<FormatError>("its shape is malformed");
    text.remove_prefix(static_cast<std::size_t>(parsed.ptr - text.data()));
  }
  return shape;
}

StoredTensor parse_npy(std::string_view head) {
  constexpr std::size_t length_at = 8;
  const int major =
      head.size() > length_at ? static_cast<unsigned char>(head[npy_magic.size()]) : 1;
  if (major < 1 || major > 3) fail<FormatError>("its .npy version {} is not supported", major);
  const std::size_t header_at = length_at + (major == 1 ? 2 : 4);
  std::uint32_t header_bytes = 0;
  if (head.size() >= header_at) std::memcpy(&header_bytes, &head[length_at], header_at - length_at);
  if (head.size() < header_at + header_bytes) fail<FormatError>("its header is truncated or huge");
  const std::string_view header = head.substr(header_at, header_bytes);

  StoredTensor tensor{.key = "data", .spec = {}, .offset = header_at + header_bytes};
  parse_descr(value_of(header, "descr"), tensor);
  TensorSpec& spec = tensor.spec;
  spec.shape = parse_shape(value_of(header, "shape"));
  tensor.bytes = checked_bytes(spec.shape, spec.dtype);
  const std::string_view column_major = value_of(header, "fortran_order");
  if (column_major.starts_with("True")) {
    spec.strides = row_major_strides(Dims(spec.shape.rbegin(), spec.shape.rend()));
    std::ranges::reverse(spec.strides);
  } else if (!column_major.starts_with("False")) {
    fail<FormatError>("its fortran_order is neither True nor False");
  }
  return tensor;
}

}  // namespace

FileContents read_npy(const InputFile& file) {
  const std::string head = file.head(1 << 20);
  try {
    StoredTensor tensor = parse_npy(head);
    const std::uint64_t end = tensor.offset + tensor.bytes;
    if (end > file.size_bytes()) {
      fail<FormatError>("it is truncated: it has {} bytes of {}", file.size_bytes(), end);
    }
    if (end < file.size_bytes()) {
      fail<FormatError>("it has {} bytes after its array; save one array in each file",
                        file.size_bytes() - end);
    }
    return {{std::move(tensor)}, {}};
  } catch (const Error& error) {
    file.reject(error.what());
  }
}

}  // namespace tensorshm::formats
