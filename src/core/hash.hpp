#pragma once

#include <cstdint>
#include <string_view>

namespace tensorshm {

/// FNV-1a. Unlike the standard library's hash, it is the same in every release.
constexpr std::uint64_t stable_hash(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace tensorshm
