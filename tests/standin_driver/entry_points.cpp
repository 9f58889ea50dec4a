// How the library finds the calls, and how tests steer the stand-in.

#include <string_view>
#include <utility>

#include "backend/cuda/api.hpp"
#include "state.hpp"

using namespace standin;

CUresult cuGetProcAddress(const char* symbol, void** address, int version, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*status*/) {
  constexpr int oldest_supported_driver = 12000;
  *address = nullptr;
#define STANDIN_OFFER(name, its_version)                                                   \
  if (std::string_view(symbol) == #name && version <= oldest_supported_driver) {           \
    *address = reinterpret_cast<void*>(static_cast<PFN_##name##_v##its_version>(&(name))); \
  }
  TENSORSHM_CUDA_CALLS(STANDIN_OFFER)
#undef STANDIN_OFFER
  return *address != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/// Makes the nth call from now fail, or none for 0. Returns what was left of the last count.
extern "C" long standin_fail_call(long nth) {
  const Lock lock(state().mutex);
  return std::exchange(state().calls_until_failure, nth);
}

/// "maps", "unmaps", "grants", "peer queries", "raw opens" and "raw closes" so far, or live
/// "handles", "reservations" and "pins".
extern "C" long standin_count(const char* what) {
  const Lock lock(state().mutex);
  state().counts["reservations"] = static_cast<long>(state().reserved.size());
  state().counts["pins"] = static_cast<long>(state().pinned.size());
  return state().counts[what];
}
