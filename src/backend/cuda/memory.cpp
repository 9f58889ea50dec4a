#include <fcntl.h>

#include <cstring>

#include "backend/cuda/device.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm::cuda {
namespace {

// A mapping or a descriptor keeps the allocation alive, so handles are held only briefly.
class AllocationHandle {
 public:
  explicit AllocationHandle(const Api& api) : api_(api) {}
  AllocationHandle(const AllocationHandle&) = delete;
  AllocationHandle& operator=(const AllocationHandle&) = delete;
  ~AllocationHandle() {
    if (value != 0) api_.cuMemRelease(value);
  }

  CUmemGenericAllocationHandle value = 0;

 private:
  const Api& api_;
};

CUdevice device_at(const Api& api, int index) {
  CUdevice device = 0;
  api.check(api.cuDeviceGet(&device, index), "find a GPU");
  return device;
}

}  // namespace

CudaDevice::CudaDevice(const Api& api, int index)
    : api_(api), index_(index), context_(api, device_at(api, index)) {
  CUuuid uuid{};
  api_.check(api_.cuDeviceGetUuid(&uuid, device_at(api, index)), "read a GPU's UUID");
  std::memcpy(uuid_.data(), uuid.bytes, uuid_.size());
}

CUmemAllocationProp CudaDevice::allocation_properties() const {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = index_;
  return properties;
}

std::uint64_t CudaDevice::granularity_bytes() {
  if (const std::uint64_t known = granularity_bytes_; known != 0) return known;
  for (const auto feature : {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                             CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED}) {
    int supported = 0;
    api_.check(api_.cuDeviceGetAttribute(&supported, feature, device_at(api_, index_)),
               "ask what a GPU supports");
    if (supported == 0) {
      fail<Unsupported>("{} cannot export memory as a file descriptor; use device='cpu'",
                        to_string(device()));
    }
  }
  const CUmemAllocationProp properties = allocation_properties();
  std::size_t bytes = 0;
  api_.check(
      api_.cuMemGetAllocationGranularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "find the GPU's page size");
  return granularity_bytes_ = bytes;
}

// Finding it out segment by segment would, for a moment, take all memory from everybody else.
void CudaDevice::check_room(std::uint64_t bytes) {
  if (bytes <= entry_segment_bytes) return;
  const Context::Scope scope(context_);
  fail_unless_free(bytes, false);
}

void CudaDevice::fail_unless_free(std::uint64_t bytes, bool failed_already) const {
  std::size_t free = 0;
  std::size_t total = 0;
  if (api_.cuMemGetInfo(&free, &total) != CUDA_SUCCESS || (!failed_already && bytes <= free))
    return;
  fail<OutOfMemory>(
      "cannot allocate {} on {}, which has {} free of {}; `tensorshm ls` shows the entries that "
      "hold memory",
      format_bytes(bytes), to_string(device()), format_bytes(free), format_bytes(total));
}

Backend::Range CudaDevice::reserve(std::uint64_t bytes) {
  const Context::Scope scope(context_);
  CUdeviceptr base = 0;
  const CUresult result = api_.cuMemAddressReserve(&base, bytes, 0, 0, 0);
  if (result != CUDA_SUCCESS) {
    api_.raise(result, fmt::format("reserve {} of GPU addresses", format_bytes(bytes)));
  }
  return {reinterpret_cast<std::byte*>(base), bytes};
}

void CudaDevice::unreserve(Range range) noexcept {
  if (!context_.inherited()) api_.cuMemAddressFree(address(range.data()), range.size());
}

os::Fd CudaDevice::create(Range range) {
  const Context::Scope scope(context_);
  const CUmemAllocationProp properties = allocation_properties();
  AllocationHandle handle(api_);
  const CUresult result = api_.cuMemCreate(&handle.value, range.size(), &properties, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) fail_unless_free(range.size(), true);
  api_.check(result, "allocate GPU memory");

  int fd = -1;
  check_with_descriptors(api_.cuMemExportToShareableHandle(
                             &fd, handle.value, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
                         "export GPU memory");
  os::Fd segment(fd);
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  map_handle(range, handle.value, Access::write);
  return segment;
}

void CudaDevice::map(Range range, const os::Fd& segment, Access access) {
  const Context::Scope scope(context_);
  AllocationHandle handle(api_);
  check_with_descriptors(api_.cuMemImportFromShareableHandle(
                             &handle.value, reinterpret_cast<void*>(std::intptr_t{segment.get()}),
                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                         "import GPU memory");
  map_handle(range, handle.value, access);
}

void CudaDevice::map_handle(Range range, CUmemGenericAllocationHandle handle, Access access) {
  api_.check(api_.cuMemMap(address(range.data()), range.size(), 0, handle, 0), "map GPU memory");
  if (const CUresult result = set_access(range, access); result != CUDA_SUCCESS) {
    unmap(range);
    api_.raise(result, "give the GPU access to its memory");
  }
}

CUresult CudaDevice::set_access(Range range, Access access) const {
  CUmemAccessDesc rights{};
  rights.location = allocation_properties().location;
  rights.flags =
      access == Access::write ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
  return api_.cuMemSetAccess(address(range.data()), range.size(), &rights, 1);
}

void CudaDevice::seal(Range range, const os::Fd& /*segment*/, bool writable) {
  if (writable) return;
  const Context::Scope scope(context_);
  api_.check(set_access(range, Access::read), "make GPU memory read-only");
}

void CudaDevice::unmap(Range range) noexcept {
  if (!context_.inherited()) api_.cuMemUnmap(address(range.data()), range.size());
}

void CudaDevice::pin(Range range) {
  const Context::Scope scope(context_);
  api_.check(api_.cuMemHostRegister(range.data(), range.size(), CU_MEMHOSTREGISTER_PORTABLE),
             "pin host memory");
}

bool CudaDevice::can_reach(Backend& peer) {
  int can = 0;
  api_.check(api_.cuDeviceCanAccessPeer(&can, device_at(api_, index_),
                                        device_at(api_, peer.device().index)),
             "ask whether two GPUs are peers");
  return can != 0;
}

// The driver has no error for running out of descriptors, and blames something else.
void CudaDevice::check_with_descriptors(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  os::checked_fd(::open("/dev/null", O_RDONLY | O_CLOEXEC), action);
  api_.raise(result, action);
}

}  // namespace tensorshm::cuda
