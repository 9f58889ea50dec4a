#include "backend/gpu/calls.hpp"

#include "core/fail.hpp"

namespace tensorshm::gpu {

void Calls::raise(Status status, std::string_view action) const {
  ErrorCode code = ErrorCode::device;
  if (classify(status) == Fault::out_of_memory) code = ErrorCode::out_of_memory;
  if (classify(status) == Fault::unsupported) code = ErrorCode::unsupported;
  throw_error(code, fmt::format("cannot {}: {}", action, describe(status)));
}

void throw_forked(const char* vendor) {
  fail<DeviceError>(
      "{} cannot be used in a child that was forked after its parent initialised it; use the "
      "'spawn' start method, or device='cpu'",
      vendor);
}

}  // namespace tensorshm::gpu
