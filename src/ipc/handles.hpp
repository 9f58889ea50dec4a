#pragma once

#include "tensorshm/ipc.hpp"

namespace tensorshm::ipc {

std::uint64_t allocation_bytes(const RawHandle& raw);

}  // namespace tensorshm::ipc
