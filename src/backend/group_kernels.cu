// A module of their own, so that a process with no group does not wait for the driver to compile
// them.

#include "backend/signal.hpp"
#include "backend/transfer.hpp"

namespace tensorshm {

extern "C" __global__ void signal_step(const Signal signal) { send_signal(signal); }

extern "C" __global__ void transfer(const Transfer job) {
  run_transfer(job, {static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x,
                     static_cast<long long>(gridDim.x) * blockDim.x});
}

}  // namespace tensorshm
