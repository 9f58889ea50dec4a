#pragma once

#include <memory>

#include "backend/gpu/calls.hpp"

namespace tensorshm::cuda {

/// Loads and initialises the driver. Throws Unsupported if there is none, or no GPU.
std::unique_ptr<gpu::Calls> open();

/// Of the calling thread. It neither loads nor initialises the driver.
bool has_current_context();

}  // namespace tensorshm::cuda
