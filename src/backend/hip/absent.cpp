// Stands in for the HIP back end in a build that had no ROCm headers.

#include "backend/hip/hip.hpp"

namespace tensorshm::hip {

std::unique_ptr<gpu::Calls> open() {
  throw Unsupported(
      "this build has no HIP back end; install ROCm's headers, set ROCM_PATH unless they are in "
      "/opt/rocm or /usr, and install tensorshm again from its source");
}

bool is_in_use() { return false; }

}  // namespace tensorshm::hip
