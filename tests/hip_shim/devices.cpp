// Switches, errors and devices.

#include <array>
#include <atomic>
#include <cstdio>
#include <string>
#include <utility>

#include "shim.hpp"

namespace shim {
namespace {

thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;

std::string setting(const char* name, const char* otherwise) {
  const char* given = std::getenv(name);
  return given != nullptr ? given : otherwise;
}

}  // namespace

int version() {
  static const int number = [] {
    const std::string text = setting("HIP_SHIM_VERSION", "7.1");
    return 100 * std::stoi(text) + std::stoi(text.substr(text.find('.') + 1));
  }();
  return number;
}

bool lacks(std::string_view feature) {
  static const std::string& listed = *new std::string(setting("HIP_SHIM_LACKS", ""));
  return listed.find(feature) != std::string::npos;
}

// HIP took its error numbers from CUDA.
hipError_t finish(CUresult result) {
  if (result != CUDA_SUCCESS) last_error = static_cast<hipError_t>(result);
  return static_cast<hipError_t>(result);
}

CUresult initialise() { return cuInit(0); }

CUresult context_of(int device, CUcontext& out) {
  static std::array<std::atomic<CUcontext>, 16> contexts{};
  out = contexts.at(device);
  if (out != nullptr) return CUDA_SUCCESS;
  CUresult result = initialise();
  if (result == CUDA_SUCCESS) result = cuDevicePrimaryCtxRetain(&out, device);
  if (result == CUDA_SUCCESS) contexts.at(device) = out;
  return result;
}

CUresult bind() {
  CUcontext wanted = nullptr;
  CUcontext current = nullptr;
  if (const CUresult result = context_of(current_device, wanted)) return result;
  cuCtxGetCurrent(&current);
  return current == wanted ? CUDA_SUCCESS : cuCtxSetCurrent(wanted);
}

}  // namespace shim

using namespace shim;

hipError_t hipRuntimeGetVersion(int* number) {
  *number = version() / 100 * 10'000'000 + version() % 100 * 100'000;
  return hipSuccess;
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

const char* hipGetErrorName(hipError_t error) {
  const char* name = nullptr;
  cuGetErrorName(static_cast<CUresult>(error), &name);
  return name != nullptr ? name : "hipErrorUnknown";
}

const char* hipGetErrorString(hipError_t error) { return hipGetErrorName(error); }

hipError_t hipGetDeviceCount(int* count) {
  const CUresult result = initialise();
  return finish(result != CUDA_SUCCESS ? result : cuDeviceGetCount(count));
}

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  current_device = device;
  return hipSuccess;
}

hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t device) {
  *uuid = {};
  return lacks("uuid") ? hipSuccess
                       : finish(cuDeviceGetUuid(reinterpret_cast<CUuuid*>(uuid), device));
}

hipError_t hipDeviceGetPCIBusId(char* text, int size, int device) {
  CUuuid uuid{};
  const CUresult result = cuDeviceGetUuid(&uuid, device);
  std::snprintf(text, size, "0000:%02hhx:00.0", uuid.bytes[0]);
  return finish(result);
}

hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) {
  return finish(cuDeviceCanAccessPeer(can, device, peer));
}

hipError_t hipDevicePrimaryCtxGetState(hipDevice_t device, unsigned* flags, int* active) {
  return finish(cuDevicePrimaryCtxGetState(device, flags, active));
}

hipError_t hipDeviceSynchronize() { return run(cuCtxSynchronize); }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return finish(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

/// For tests, which have no HIP call to ask it with.
extern "C" int shim_has_context(int device) {
  unsigned flags = 0;
  int active = 0;
  cuDevicePrimaryCtxGetState(device, &flags, &active);
  return active;
}
