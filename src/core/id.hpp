#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace tensorshm {

/// 128 bits that name one thing across processes: a GPU, a region of memory, a version, a client.
using Id = std::array<std::uint8_t, 16>;

/// As nvidia-smi or rocminfo writes it.
std::string format_gpu_uuid(const Id& uuid);

/// The same for an instance of NVIDIA's Multi-Instance GPU.
std::string format_mig_uuid(const Id& uuid);

/// Instances have UUIDs of version 5. Those of whole GPUs have no version, so one in 64 passes too.
bool may_be_mig_uuid(const Id& uuid);

}  // namespace tensorshm
