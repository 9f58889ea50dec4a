#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace tensorshm {

/// 128 bits that name one thing across processes: a GPU, a region of memory, a version, a client.
using Id = std::array<std::uint8_t, 16>;

/// As nvidia-smi or rocminfo writes it.
std::string format_gpu_uuid(const Id& uuid);

}  // namespace tensorshm
