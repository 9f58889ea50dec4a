// Initialisation, devices and contexts.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <utility>

#include "state.hpp"

namespace standin {
namespace {

bool devices_are(std::string_view kind) {
  const char* given = std::getenv("STANDIN_DEVICES");
  return given != nullptr && given == kind;
}

// The UUID of physical device n starts with the byte 0xa0 + n.
std::vector<int> visible_devices() {
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream items(listed != nullptr ? listed : "0,1");
  const std::string prefix = devices_are("mig") ? "MIG-" : "GPU-";
  std::vector<int> found;
  for (std::string item; std::getline(items, item, ',');) {
    if (item == "0" || item.starts_with(prefix + "a0")) {
      found.push_back(0);
    } else if (item == "1" || item.starts_with(prefix + "a1")) {
      found.push_back(1);
    } else {
      break;
    }
  }
  return found;
}

CUresult with_device(CUdevice device, const std::function<void(CUctx_st&)>& body) {
  return enter(Needs::driver, [&](Lock&) {
    if (static_cast<std::size_t>(device) >= state().contexts.size())
      return CUDA_ERROR_INVALID_DEVICE;
    body(state().contexts[device]);
    return CUDA_SUCCESS;
  });
}

}  // namespace

State& state() {
  static auto* const instance = new State;
  return *instance;
}

bool lacks(std::string_view feature) {
  const char* listed = std::getenv("STANDIN_LACKS");
  return listed != nullptr && std::string_view(listed).find(feature) != std::string_view::npos;
}

bool are_peers(int physical, int other) {
  return physical != other && !lacks("peer-access") && !devices_are("mig");
}

ThreadState& this_thread() {
  thread_local ThreadState instance;
  return instance;
}

CUcontext current_context() {
  return this_thread().depth == 0 ? nullptr : this_thread().stack.at(this_thread().depth - 1);
}

CUresult enter(Needs needs, const std::function<CUresult(Lock&)>& body) {
  if (state().initialised_in != ::getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock(state().mutex);
  long& countdown = state().calls_until_failure;
  if (needs != Needs::nothing && countdown > 0) {
    --countdown;
    if (countdown == 0) return CUDA_ERROR_UNKNOWN;
  }
  if (needs == Needs::context) {
    if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
    if (current_context()->fault != CUDA_SUCCESS) return current_context()->fault;
  }
  return body(lock);
}

}  // namespace standin

using namespace standin;

CUresult cuInit(unsigned /*flags*/) {
  if (const int owner = state().initialised_in; owner != 0) {
    return owner == ::getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  }
  if (const char* gate = std::getenv("STANDIN_GATE")) std::ifstream(gate).peek();
  for (const int physical : visible_devices()) {
    state().contexts.push_back({static_cast<int>(state().contexts.size()), physical});
  }
  if (state().contexts.empty()) return CUDA_ERROR_NO_DEVICE;
  state().initialised_in = ::getpid();
  // These descriptors stand for the driver's own files, which the library keeps from children.
  ::pthread_atfork([] { state().mutex.lock(); }, [] { state().mutex.unlock(); },
                   [] {
                     for (auto& [address, mapping] : state().mapped) {
                       if (mapping.plain_fd >= 0) ::close(std::exchange(mapping.plain_fd, -1));
                     }
                     state().mutex.unlock();
                   });
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return with_device(0, [&](CUctx_st&) { *count = static_cast<int>(state().contexts.size()); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return with_device(device, [&](CUctx_st& it) {
    std::memset(uuid, 0xA0 + (devices_are("twins") ? 0 : it.physical), sizeof *uuid);
    if (devices_are("mig")) uuid->bytes[6] = 0x50;  // Its version.
  });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return with_device(device, [&](CUctx_st&) {
    std::snprintf(name, size, "Stand-in%s", devices_are("mig") ? " MIG 1g.8gb" : "");
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const bool is_about_rdma =
      attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED ||
      attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
  const bool lacking = lacks(is_about_rdma ? "rdma" : "export");
  return with_device(device, [&](CUctx_st&) { *value = lacking ? 0 : 1; });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  if (static_cast<std::size_t>(peer) >= state().contexts.size()) return CUDA_ERROR_INVALID_DEVICE;
  return with_device(device, [&](CUctx_st& it) {
    ++state().counts["peer queries"];
    *can = are_peers(it.physical, state().contexts[peer].physical) ? 1 : 0;
  });
}

// The headers of CUDA 13 no longer declare this form, which drivers still have.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" CUresult cuCtxCreate_v2(CUcontext* context, unsigned /*flags*/, CUdevice device) {
  return with_device(device, [&](CUctx_st& primary) {
    *context = &state().other_contexts.emplace_back(CUctx_st{device, primary.physical, true});
    this_thread().stack.at(this_thread().depth++) = *context;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return with_device(device, [&](CUctx_st& it) {
    it.active = true;
    *context = &it;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return with_device(device, [&](CUctx_st& it) {
    *flags = 0;
    *active = it.active ? 1 : 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return enter(Needs::driver, [&](Lock&) {
    this_thread().stack.at(this_thread().depth++) = context;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (this_thread().depth != 0) --this_thread().depth;
  this_thread().stack.at(this_thread().depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (this_thread().depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = current_context();
  --this_thread().depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current_context()->ordinal;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  return enter(Needs::context, [](Lock& lock) {
    if (break_captures()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    wait_for_context(lock, current_context());
    return current_context()->fault;
  });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** meaning) {
  *meaning = "the stand-in driver refused";
  return CUDA_SUCCESS;
}
