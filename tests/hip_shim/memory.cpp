#include <array>
#include <bit>
#include <cstring>

#include "shim.hpp"

namespace shim {
namespace {

using Memory = CUmemGenericAllocationHandle;

CUmemAllocationProp shareable_on(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  return properties;
}

/// The fields are read by their places, whichever headers this is built with.
CUresult translate(const hipMemAllocationProp* given, CUmemAllocationProp& out) {
  struct Places {
    int type, handle_type, location_type, device;
  };
  const Places at = version() < 503 ? Places{4, 3, 1, 2} : Places{0, 1, 2, 3};
  std::array<int, 7> words{};
  std::memcpy(words.data(), given, sizeof words);
  out = shareable_on(words[at.device]);
  if (version() >= 503) out.allocFlags.gpuDirectRDMACapable = words[6] >> 8 & 1;
  const bool is_right =
      words[at.type] == 1 && words[at.handle_type] == 1 && words[at.location_type] == 1;
  return is_right ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace
}  // namespace shim

using namespace shim;

hipError_t hipMemGetAllocationGranularity(size_t* bytes, const hipMemAllocationProp* given,
                                          hipMemAllocationGranularity_flags) {
  CUmemAllocationProp properties{};
  if (const CUresult result = translate(given, properties)) return finish(result);
  return finish(
      cuMemGetAllocationGranularity(bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* out, size_t bytes,
                        const hipMemAllocationProp* given, unsigned long long flags) {
  CUmemAllocationProp properties{};
  if (const CUresult result = translate(given, properties)) return finish(result);
  return run(
      [&] { return cuMemCreate(reinterpret_cast<Memory*>(out), bytes, &properties, flags); });
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t memory) {
  return finish(cuMemRelease(address(memory)));
}

hipError_t hipMemExportToShareableHandle(void* out, hipMemGenericAllocationHandle_t memory,
                                         hipMemAllocationHandleType type,
                                         unsigned long long flags) {
  if (lacks("export")) return finish(CUDA_ERROR_NOT_SUPPORTED);
  return finish(cuMemExportToShareableHandle(out, address(memory),
                                             static_cast<CUmemAllocationHandleType>(type), flags));
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t* out, void* given,
                                           hipMemAllocationHandleType type) {
  const std::intptr_t fd =
      version() < 701 ? *static_cast<int*>(given) : static_cast<int>(address(given));
  return run([&] {
    const CUmemAllocationProp properties = shareable_on(0);
    if (lacks("import"))
      return cuMemCreate(reinterpret_cast<Memory*>(out), 2 << 20, &properties, 0);
    return cuMemImportFromShareableHandle(reinterpret_cast<Memory*>(out),
                                          reinterpret_cast<void*>(fd),
                                          static_cast<CUmemAllocationHandleType>(type));
  });
}

hipError_t hipMemAddressReserve(void** out, size_t bytes, size_t alignment, void* hint,
                                unsigned long long flags) {
  return run(
      [&] { return cuMemAddressReserve(address_of(out), bytes, alignment, address(hint), flags); });
}

hipError_t hipMemAddressFree(void* base, size_t bytes) {
  return finish(cuMemAddressFree(address(base), bytes));
}

hipError_t hipMemMap(void* base, size_t bytes, size_t offset,
                     hipMemGenericAllocationHandle_t memory, unsigned long long flags) {
  return finish(cuMemMap(address(base), bytes, offset, address(memory), flags));
}

hipError_t hipMemUnmap(void* base, size_t bytes) {
  return finish(cuMemUnmap(address(base), bytes));
}

hipError_t hipMemSetAccess(void* base, size_t bytes, const hipMemAccessDesc* rights, size_t count) {
  return finish(cuMemSetAccess(address(base), bytes,
                               reinterpret_cast<const CUmemAccessDesc*>(rights), count));
}

hipError_t hipMalloc(void** out, size_t bytes) {
  return run([&] { return cuMemAlloc(address_of(out), bytes); });
}

hipError_t hipFree(void* base) {
  return run([&] { return cuMemFree(address(base)); });
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  return run([&] { return cuMemGetInfo(free, total); });
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* bytes, hipDeviceptr_t inside) {
  return run([&] { return cuMemGetAddressRange(address_of(base), bytes, address(inside)); });
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* out, void* base) {
  return run(
      [&] { return cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(out), address(base)); });
}

hipError_t hipIpcOpenMemHandle(void** out, hipIpcMemHandle_t handle, unsigned flags) {
  if (flags != (version() < 503 ? 0 : 1)) return finish(CUDA_ERROR_INVALID_VALUE);
  return run([&] {
    return cuIpcOpenMemHandle(address_of(out), std::bit_cast<CUipcMemHandle>(handle),
                              CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  });
}

hipError_t hipIpcCloseMemHandle(void* base) {
  return run([&] { return cuIpcCloseMemHandle(address(base)); });
}

hipError_t hipHostRegister(void* base, size_t bytes, unsigned flags) {
  return run([&] { return cuMemHostRegister(base, bytes, flags); });
}

hipError_t hipHostUnregister(void* base) {
  return run([&] { return cuMemHostUnregister(base); });
}

hipError_t hipHostGetDevicePointer(void** out, void* host, unsigned flags) {
  return run([&] { return cuMemHostGetDevicePointer(address_of(out), host, flags); });
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* out, const void* pointer) {
  *out = {};
  std::array wanted{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                    CU_POINTER_ATTRIBUTE_IS_MANAGED};
  int type = 0;
  std::array<void*, 3> answers{&type, &out->device, &out->isManaged};
  const CUresult result =
      cuPointerGetAttributes(wanted.size(), wanted.data(), answers.data(), address(pointer));
  if (result == CUDA_SUCCESS && version() < 600 && type-- == 0)
    return finish(CUDA_ERROR_INVALID_VALUE);
  std::memcpy(static_cast<void*>(out), &type, sizeof type);
  return finish(result);
}

hipError_t hipPointerGetAttribute(void* out, hipPointer_attribute attribute,
                                  hipDeviceptr_t pointer) {
  if (attribute != HIP_POINTER_ATTRIBUTE_BUFFER_ID) return finish(CUDA_ERROR_NOT_SUPPORTED);
  CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  return finish(cuPointerGetAttributes(1, &wanted, &out, address(pointer)));
}
