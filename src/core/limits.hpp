#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "tensorshm/metadata.hpp"
#include "tensorshm/tensor.hpp"

namespace tensorshm {

inline constexpr std::size_t max_name_bytes = 255;
inline constexpr std::size_t max_key_bytes = 65535;
inline constexpr std::size_t max_dimensions = 32;
inline constexpr std::size_t max_tensors = 1'000'000;
inline constexpr std::size_t max_metadata_bytes = 16 << 20;
inline constexpr std::size_t max_message_metadata_bytes = 64 << 10;
/// The metadata key under which Python keeps all of a nested value but its tensors.
inline constexpr std::string_view tree_key = "tensorshm.tree";
/// Far beyond any machine, and small enough that sums of sizes cannot overflow.
inline constexpr std::uint64_t max_memory_bytes = std::uint64_t{1} << 60;

/// As in Kubernetes: G and GB are powers of ten, Gi and GiB powers of two. Throws InvalidArgument.
TENSORSHM_API std::uint64_t parse_size(const std::string& text);

// Each throws InvalidArgument.
void check_name(std::string_view name);
void check_key(std::string_view key);
void check_rank(int rank, int size);
void check_tensor_count(std::size_t count);
void check_metadata(const Metadata& metadata);
/// The structure of a nested value does not count against a message's smaller limit.
void check_message_metadata(const Metadata& metadata);

}  // namespace tensorshm
