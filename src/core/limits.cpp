#include "core/limits.hpp"

#include <cmath>
#include <cstdlib>

#include "core/fail.hpp"
#include "core/rank_state.hpp"
#include "core/text.hpp"

namespace tensorshm {
namespace {

void check_pairs(const Metadata& metadata, std::size_t limit_bytes, bool tree_is_free) {
  std::size_t bytes = 0;
  for (const auto& [key, value] : metadata) {
    if (!tree_is_free || key != tree_key) bytes += key.size() + value.size();
  }
  if (bytes > limit_bytes) {
    const bool in_mebibytes = limit_bytes >= 1 << 20;
    fail<InvalidArgument>("the metadata has {} bytes; the limit is {} {}. Store data as tensors",
                          bytes, limit_bytes >> (in_mebibytes ? 20 : 10),
                          in_mebibytes ? "MiB" : "KiB");
  }
  for (const auto& [key, value] : metadata) {
    if (!is_utf8(key) || !is_utf8(value)) {
      fail<InvalidArgument>("the metadata under {} is not UTF-8", quote(key));
    }
  }
}

}  // namespace

std::uint64_t parse_size(const std::string& text) {
  char* end = nullptr;
  double bytes = std::strtod(text.c_str(), &end);
  std::string unit = end + std::string_view(end).starts_with(' ');
  for (char& letter : unit)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (unit.ends_with('b')) unit.pop_back();
  if (const std::size_t power =
          unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
      power != std::string::npos && (unit.size() == 1 || unit.substr(1) == "i")) {
    bytes *= std::pow(unit.size() == 1 ? 1000 : 1024, power + 1);
    unit.clear();
  }
  if (end == text.c_str() || !unit.empty() || !(bytes >= 0 && bytes <= max_memory_bytes)) {
    fail<InvalidArgument>("{} is no size; write it as in 512MiB, 40GiB or 1.5GB", quote(text));
  }
  return static_cast<std::uint64_t>(bytes);
}

void check_name(std::string_view name) {
  if (name.empty()) fail<InvalidArgument>("a name cannot be empty");
  if (name.size() > max_name_bytes) {
    fail<InvalidArgument>("the name {} has {} bytes; the limit is {}", quote(name), name.size(),
                          max_name_bytes);
  }
  if (!is_utf8(name) || has_control_character(name)) {
    fail<InvalidArgument>("the name {} must be UTF-8 without control characters", quote(name));
  }
}

void check_key(std::string_view key) {
  if (key.size() > max_key_bytes) {
    fail<InvalidArgument>("the key {} has {} bytes; the limit is {}", quote(key), key.size(),
                          max_key_bytes);
  }
  if (!is_utf8(key)) fail<InvalidArgument>("the key {} is not UTF-8", quote(key));
}

void check_rank(int rank, int size) {
  if (size < 1 || size > RankState::max_ranks) {
    fail<InvalidArgument>("a group's size must be from 1 to {}, not {}", RankState::max_ranks,
                          size);
  }
  if (rank < 0 || rank >= size) {
    fail<InvalidArgument>("in a group of {}, a rank is from 0 to {}, not {}", size, size - 1, rank);
  }
}

void check_tensor_count(std::size_t count) {
  if (count > max_tensors) {
    fail<InvalidArgument>("{} tensors are more than the limit of {} in an entry; stack them", count,
                          max_tensors);
  }
}

void check_metadata(const Metadata& metadata) { check_pairs(metadata, max_metadata_bytes, false); }

void check_message_metadata(const Metadata& metadata) {
  check_pairs(metadata, max_message_metadata_bytes, true);
}

}  // namespace tensorshm
