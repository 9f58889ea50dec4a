#include "backend/gpu/device.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm::gpu {
namespace {

Id uuid_of(Calls& calls, int index) {
  Id uuid{};
  calls.check(calls.uuid(index, uuid), "read a GPU's UUID");
  return uuid;
}

}  // namespace

GpuDevice::GpuDevice(Calls& calls, int index, const std::vector<Backend*>& all)
    : calls_(calls),
      index_(index),
      all_(all),
      backend_({calls.vendor().kind, index}, uuid_of(calls, index),
               {make_memory(*this), make_kernels(*this), make_streams(*this),
                make_raw_handles(*this), make_flags(*this)}) {}

// The driver has no error for running out of descriptors, and blames something else.
void GpuDevice::check_with_descriptors(Status status, std::string_view action) const {
  if (status == 0) return;
  os::check_descriptors_left(action);
  calls_.raise(status, action);
}

void GpuDevice::fail_unless_free(std::uint64_t bytes, bool failed_already) const {
  std::size_t free = 0;
  std::size_t total = 0;
  if (calls_.memory_info(free, total) != 0 || (!failed_already && bytes <= free)) return;
  fail<OutOfMemory>(
      "cannot allocate {} on {}, which has {} free of {}; `tensorshm ls` shows the entries that "
      "hold memory",
      format_bytes(bytes), to_string(device()), format_bytes(free), format_bytes(total));
}

// Any other failure may pass, and must not settle the matter.
bool GpuDevice::is_offered(Status status, std::string_view action) const {
  const Fault fault = calls_.classify(status);
  if (fault == Fault::unsupported || fault == Fault::refused) return false;
  calls_.check(status, action);
  return true;
}

StreamRef GpuDevice::trial_stream() {
  if (trial_stream_ == StreamRef{}) trial_stream_ = backend_.streams().create();
  return trial_stream_;
}

}  // namespace tensorshm::gpu
