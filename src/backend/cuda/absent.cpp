// Stands in for the CUDA back end in a build that had no CUDA headers.

#include "backend/cuda/cuda.hpp"

namespace tensorshm::cuda {

std::unique_ptr<gpu::Calls> open() {
  throw Unsupported("this build has no CUDA back end; `pip install .` builds one with no toolkit");
}

bool has_current_context() { return false; }

}  // namespace tensorshm::cuda
