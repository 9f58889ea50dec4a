// A module of their own, as the kernels of groups are. Each action is a kernel, so that it takes
// only the registers that it needs.

#include "backend/delta.hpp"

namespace tensorshm {

template <Delta::Action What>
__device__ void run_share(const Delta& job) {
  delta::run<1, What>(job, static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x,
                      static_cast<long long>(gridDim.x) * blockDim.x);
}

extern "C" __global__ void delta_checksum(const Delta job) {
  run_share<Delta::Action::checksum>(job);
}
extern "C" __global__ void delta_compare(const Delta job) {
  run_share<Delta::Action::compare>(job);
}
extern "C" __global__ void delta_encode(const Delta job) { run_share<Delta::Action::encode>(job); }
extern "C" __global__ void delta_apply(const Delta job) { run_share<Delta::Action::apply>(job); }

}  // namespace tensorshm
