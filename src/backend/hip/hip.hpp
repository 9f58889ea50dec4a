#pragma once

#include <memory>

#include "backend/gpu/calls.hpp"

namespace tensorshm::hip {

inline constexpr const char* runtime_library = "libamdhip64.so";
/// The kernel's driver. A process has it open once it has initialised HIP.
inline constexpr const char* device_file = "/dev/kfd";

/// Loads and initialises the runtime. Throws Unsupported if there is none, or no GPU.
std::unique_ptr<gpu::Calls> open();

/// Whether anything in this process has initialised HIP. It neither loads nor initialises it.
bool is_in_use();

}  // namespace tensorshm::hip
