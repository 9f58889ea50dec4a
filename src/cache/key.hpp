#pragma once

#include <cstring>
#include <span>
#include <string_view>

#include "protocol/cache_index.hpp"

namespace tensorshm::cache {

using Keys = std::span<const std::string_view>;

/// A key of 1 to 64 bytes as words, which is how the index has it. Both that and the hash are part
/// of the layout.
class Key {
 public:
  Key() = default;
  /// Each cache has a seed of its own, so that nobody can prepare keys that collide.
  Key(std::string_view bytes, std::uint64_t seed) : bytes_(bytes), hash_(seed ^ bytes.size()) {
    for_each_word([&](std::size_t /*at*/, std::uint64_t word) { hash_ = mix(hash_ ^ word); });
    hash_ = mix(hash_);
  }

  std::uint64_t hash() const { return hash_; }

  /// The answer counts only if the block's state is the same afterwards.
  bool is_in(const protocol::BlockRecord& block) const {
    std::uint64_t difference = block.key_bytes.load() ^ bytes_.size();
    for_each_word(
        [&](std::size_t at, std::uint64_t word) { difference |= block.key[at].load() ^ word; });
    return difference == 0;
  }
  void write_to(protocol::BlockRecord& block) const {
    block.key_bytes.store(bytes_.size());
    for_each_word([&](std::size_t at, std::uint64_t word) { block.key[at].store(word); });
  }

 private:
  static std::uint64_t mix(std::uint64_t value) {
    const auto product = static_cast<__uint128_t>(value) * 0x9E3779B97F4A7C15;
    return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
  }

  // The last word overlaps the one before it, which is quicker than padding it.
  template <class Visit>
  void for_each_word(const Visit& visit) const {
    std::uint64_t word = 0;
    if (bytes_.size() < sizeof word) {
      std::memcpy(&word, bytes_.data(), bytes_.size());
      return visit(0, word);
    }
    const std::size_t last = (bytes_.size() - 1) / sizeof word;
    for (std::size_t at = 0; at < last; ++at) {
      std::memcpy(&word, &bytes_[at * sizeof word], sizeof word);
      visit(at, word);
    }
    std::memcpy(&word, &bytes_[bytes_.size() - sizeof word], sizeof word);
    visit(last, word);
  }

  std::string_view bytes_;
  std::uint64_t hash_ = 0;
};

}  // namespace tensorshm::cache
