#pragma once

#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "core/manifest.hpp"

// One of everything that processes pass to each other. These are the fuzzers' seeds, and their
// bytes are in tests/golden. Each field has a value of its own, so that a swap of two shows.

namespace tensorshm::fuzz {

template <class Bytes = Id>
Bytes counting_from(std::uint8_t first) {
  Bytes bytes{};
  std::iota(bytes.begin(), bytes.end(), first);
  return bytes;
}

struct SampleMessage {
  std::string name;
  std::string packet;
  /// Decodes a packet as this kind of message, and encodes it again. Throws FormatError.
  std::string (*recode)(std::string_view packet);
};

/// Each request and its reply.
std::vector<SampleMessage> sample_messages();

/// From lay_out(): two devices, a tie, dense strides, an empty tensor and one with no dimensions.
Manifest sample_copied_manifest();
/// As `copy=False` makes them: a raw handle, a lender, and strides with gaps.
Manifest sample_shared_manifest();

}  // namespace tensorshm::fuzz
