#include <array>
#include <bit>
#include <vector>

#include "backend/cuda/api.hpp"
#include "backend/cuda/cuda.hpp"
#include "core/fail.hpp"
#include "delta_kernels_ptx.hpp"
#include "group_kernels_ptx.hpp"
#include "kernels_ptx.hpp"

namespace tensorshm::cuda {
namespace {

using gpu::Fault;
using gpu::Status;

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
CUstream native(StreamRef stream) { return static_cast<CUstream>(stream.handle); }
CUevent native(EventRef event) { return static_cast<CUevent>(event.handle); }

/// Takes a call's result of the driver's type T, and stores it as a pointer.
template <class T>
class Into {
 public:
  explicit Into(void*& target) : target_(target) {}
  Into(const Into&) = delete;
  Into& operator=(const Into&) = delete;
  ~Into() { target_ = reinterpret_cast<void*>(value_); }

  operator T*() { return &value_; }  // NOLINT(google-explicit-constructor)

 private:
  void*& target_;
  T value_{};
};

CUmemAllocationProp shareable(gpu::AllocationKind kind) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, kind.device};
  properties.allocFlags.gpuDirectRDMACapable = kind.for_rdma ? 1 : 0;
  return properties;
}

// A CUdevice is its ordinal.
class CudaCalls final : public gpu::Calls {
  using Memory = CUmemGenericAllocationHandle;

 public:
  CudaCalls() {
    const CUresult result = api_.cuInit(0);
    if (result == CUDA_ERROR_NOT_INITIALIZED) gpu::throw_forked("CUDA");
    check(result, "initialise CUDA");
    int count = 0;
    check(api_.cuDeviceGetCount(&count), "count the GPUs");
    if (count == 0) raise(CUDA_ERROR_NO_DEVICE, "initialise CUDA");
    contexts_ = std::vector<std::atomic<CUcontext>>(count);
  }

  gpu::Vendor vendor() const override { return {DeviceKind::cuda, "CUDA", "cuda", true}; }
  Fault classify(Status status) const override {
    switch (status) {
      case CUDA_ERROR_NOT_READY:
        return Fault::not_ready;
      case CUDA_ERROR_INVALID_DEVICE:
      case CUDA_ERROR_INVALID_VALUE:
        return Fault::refused;
      case CUDA_ERROR_INVALID_CONTEXT:
      case CUDA_ERROR_INVALID_HANDLE:
        return Fault::wrong_context;
      case CUDA_ERROR_OUT_OF_MEMORY:
        return Fault::out_of_memory;
      case CUDA_ERROR_NOT_SUPPORTED:
      case CUDA_ERROR_NO_DEVICE:
      case CUDA_ERROR_STUB_LIBRARY:
      case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        return Fault::unsupported;
      default:
        return Fault::other;
    }
  }
  std::string describe(Status status) const override {
    const char* name = nullptr;
    const char* meaning = nullptr;
    api_.cuGetErrorName(static_cast<CUresult>(status), &name);
    api_.cuGetErrorString(static_cast<CUresult>(status), &meaning);
    return fmt::format("{} ({})", meaning != nullptr ? meaning : "unknown CUDA error",
                       name != nullptr ? name : std::to_string(status));
  }

  int device_count() const override { return static_cast<int>(contexts_.size()); }
  Status uuid(int device, Id& out) override {
    static_assert(sizeof out == sizeof(CUuuid));
    return api_.cuDeviceGetUuid(reinterpret_cast<CUuuid*>(&out), device);
  }
  // No attribute tells, but the name ends in the instance's profile, as in "MIG 1g.10gb".
  bool is_mig(int device) override {
    std::array<char, 256> name{};
    api_.cuDeviceGetName(name.data(), name.size() - 1, device);
    return std::string_view(name.data()).find(" MIG ") != std::string_view::npos;
  }
  Status is_in_use(int device, bool& out) override {
    unsigned flags = 0;
    int active = 0;
    const Status status = api_.cuDevicePrimaryCtxGetState(device, &flags, &active);
    out = active != 0;
    return status;
  }
  int current_device() override {
    CUdevice device = 0;
    return api_.cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : 0;
  }
  Status enter(int device, Entered& out) override {
    CUcontext wanted = nullptr;
    CUcontext current = nullptr;
    if (const Status status = primary_context(device, wanted)) return status;
    if (const Status status = api_.cuCtxGetCurrent(&current)) return status;
    if (current != wanted) {
      if (const Status status = api_.cuCtxPushCurrent(wanted)) return status;
      out.previous = Device::current;  // The driver's stack remembers which.
    }
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    api_.cuThreadExchangeStreamCaptureMode(&mode);
    out.capture_mode = mode;
    return 0;
  }
  void leave(const Entered& entered) noexcept override {
    auto mode = static_cast<CUstreamCaptureMode>(entered.capture_mode);
    api_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext popped = nullptr;
    if (entered.previous) api_.cuCtxPopCurrent(&popped);
  }
  Status can_reach(int device, int peer, int& out) override {
    return api_.cuDeviceCanAccessPeer(&out, device, peer);
  }
  Status memory_info(std::size_t& free, std::size_t& total) override {
    return api_.cuMemGetInfo(&free, &total);
  }
  Status inspect(const void* pointer, gpu::PointerFacts& out) override {
    using enum gpu::PointerFacts::Kind;
    std::array wanted{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    unsigned is_managed = 0;
    CUmemoryPool pool = nullptr;
    std::array<void*, 5> answers{&type, &is_managed, &pool, &out.id, &out.device};
    const Status status =
        api_.cuPointerGetAttributes(wanted.size(), wanted.data(), answers.data(), address(pointer));
    if (type != 0) out.kind = type == CU_MEMORYTYPE_HOST ? host : device;
    if (is_managed != 0) out.kind = managed;
    out.from_async_pool = pool != nullptr;
    return status;
  }

  Status may_export(int device, bool& out) override {
    return has_all(device,
                   {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED},
                   out);
  }
  Status may_offer_rdma(int device, bool& out) override {
    return has_all(device,
                   {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
                    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED},
                   out);
  }
  Status granularity(gpu::AllocationKind kind, std::size_t& out) override {
    const CUmemAllocationProp properties = shareable(kind);
    return api_.cuMemGetAllocationGranularity(&out, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  }
  Status reserve(std::size_t bytes, void*& out) override {
    return api_.cuMemAddressReserve(Into<CUdeviceptr>(out), bytes, 0, 0, 0);
  }
  Status unreserve(Range range) override {
    return api_.cuMemAddressFree(address(range.data()), range.size());
  }
  Status create(gpu::AllocationKind kind, std::size_t bytes, Handle& out) override {
    const CUmemAllocationProp properties = shareable(kind);
    return api_.cuMemCreate(Into<Memory>(out), bytes, &properties, 0);
  }
  Status release(Handle memory) override { return api_.cuMemRelease(address(memory)); }
  Status export_fd(Handle memory, int& out) override {
    return api_.cuMemExportToShareableHandle(&out, address(memory),
                                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  }
  Status import_fd(int fd, Handle& out) override {
    return api_.cuMemImportFromShareableHandle(Into<Memory>(out),
                                               reinterpret_cast<void*>(std::intptr_t{fd}),
                                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  }
  Status map(Range range, Handle memory) override {
    return api_.cuMemMap(address(range.data()), range.size(), 0, address(memory), 0);
  }
  Status unmap(Range range) override {
    return api_.cuMemUnmap(address(range.data()), range.size());
  }
  Status set_access(std::span<const int> devices, Range range, bool writable) override {
    const auto flags =
        writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
    std::vector<CUmemAccessDesc> rights;
    rights.reserve(devices.size());
    for (const int device : devices)
      rights.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, device}, flags});
    return api_.cuMemSetAccess(address(range.data()), range.size(), rights.data(), rights.size());
  }

  Status allocate(std::size_t bytes, void*& out) override {
    return api_.cuMemAlloc(Into<CUdeviceptr>(out), bytes);
  }
  Status free(void* base) override { return api_.cuMemFree(address(base)); }
  Status range_of(const void* inside, void*& base, std::size_t& bytes) override {
    return api_.cuMemGetAddressRange(Into<CUdeviceptr>(base), &bytes, address(inside));
  }
  Status export_raw(const void* base, RawHandle& out) override {
    static_assert(sizeof out == sizeof(CUipcMemHandle));
    return api_.cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(&out), address(base));
  }
  Status open_raw(const RawHandle& handle, void*& out) override {
    return api_.cuIpcOpenMemHandle(Into<CUdeviceptr>(out), std::bit_cast<CUipcMemHandle>(handle),
                                   CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  }
  Status close_raw(void* base) override { return api_.cuIpcCloseMemHandle(address(base)); }
  Status register_host(Range range, gpu::HostUse use) override {
    const unsigned flags = CU_MEMHOSTREGISTER_PORTABLE |
                           (use == gpu::HostUse::kernels ? CU_MEMHOSTREGISTER_DEVICEMAP : 0) |
                           (use == gpu::HostUse::reading ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
    return api_.cuMemHostRegister(range.data(), range.size(), flags);
  }
  Status unregister_host(void* base) override { return api_.cuMemHostUnregister(base); }
  Status host_on_device(void* host, void*& out) override {
    return api_.cuMemHostGetDevicePointer(Into<CUdeviceptr>(out), host, 0);
  }

  Status zero(StreamRef stream, Range range) override {
    return api_.cuMemsetD8Async(address(range.data()), 0, range.size(), native(stream));
  }
  Status copy(StreamRef stream, void* to, const void* from, std::size_t bytes) override {
    return api_.cuMemcpyAsync(address(to), address(from), bytes, native(stream));
  }
  Status copy_between(StreamRef stream, int to_device, void* to, int from_device, const void* from,
                      std::size_t bytes) override {
    CUcontext target = nullptr;
    if (const Status status = primary_context(to_device, target)) return status;
    return api_.cuMemcpyPeerAsync(address(to), target, address(from), contexts_[from_device], bytes,
                                  native(stream));
  }
  Status load(gpu::Module module, Handle& out) override {
    constexpr std::array texts{kernels_ptx, group_kernels_ptx, delta_kernels_ptx};
    return api_.cuModuleLoadData(Into<CUmodule>(out), texts.at(static_cast<std::size_t>(module)));
  }
  Status find_kernel(Handle module, const char* name, Handle& out) override {
    return api_.cuModuleGetFunction(Into<CUfunction>(out), static_cast<CUmodule>(module), name);
  }
  Status launch(StreamRef stream, Handle kernel, unsigned blocks, unsigned threads,
                void** arguments) override {
    return api_.cuLaunchKernel(static_cast<CUfunction>(kernel), blocks, 1, 1, threads, 1, 1, 0,
                               native(stream), arguments, nullptr);
  }
  Status write_flag(StreamRef stream, void* on_device, std::uint32_t value) override {
    return api_.cuStreamWriteValue32(native(stream), address(on_device), value,
                                     CU_STREAM_WRITE_VALUE_DEFAULT);
  }
  Status await_flag(StreamRef stream, void* on_device) override {
    return api_.cuStreamWaitValue32(native(stream), address(on_device), 1,
                                    CU_STREAM_WAIT_VALUE_GEQ);
  }

  Status create_stream(StreamRef& out) override {
    return api_.cuStreamCreate(Into<CUstream>(out.handle), CU_STREAM_NON_BLOCKING);
  }
  Status home_of(StreamRef stream, gpu::StreamHome& out) override {
    CUcontext owner = nullptr;
    if (const Status status = api_.cuStreamGetCtx(native(stream), &owner)) return status;
    if (const Status status = api_.cuCtxPushCurrent(owner)) return status;
    const Status status = api_.cuCtxGetDevice(&out.device);
    out.in_primary_context = status == 0 && owner == contexts_[out.device];
    api_.cuCtxPopCurrent(&owner);
    return status;
  }
  Status is_capturing(StreamRef stream, bool& out) override {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    const Status status = api_.cuStreamIsCapturing(native(stream), &capture);
    out = status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return out ? 0 : status;
  }
  std::uint64_t capture_id(StreamRef stream) override {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    api_.cuStreamGetCaptureInfo(native(stream), &capture, &id, nullptr, nullptr, nullptr);
    return id;
  }
  Status stream_id(StreamRef stream, std::uint64_t& out) override {
    unsigned long long id = 0;
    const Status status = api_.cuStreamGetId(native(stream), &id);
    out = id;
    return status;
  }
  Status create_event(EventRef& out) override {
    return api_.cuEventCreate(Into<CUevent>(out.handle), CU_EVENT_DISABLE_TIMING);
  }
  Status destroy_event(EventRef event) override { return api_.cuEventDestroy(native(event)); }
  Status record(StreamRef stream, EventRef event) override {
    return api_.cuEventRecord(native(event), native(stream));
  }
  Status wait_event(StreamRef stream, EventRef event) override {
    return api_.cuStreamWaitEvent(native(stream), native(event), 0);
  }
  Status query(EventRef event) override { return api_.cuEventQuery(native(event)); }
  Status synchronize() override { return api_.cuCtxSynchronize(); }

 private:
  Status has_all(int device, std::initializer_list<CUdevice_attribute> features, bool& out) const {
    out = true;
    for (const CUdevice_attribute feature : features) {
      int supported = 0;
      if (const Status status = api_.cuDeviceGetAttribute(&supported, feature, device))
        return status;
      if (supported == 0) out = false;
    }
    return 0;
  }

  Status primary_context(int device, CUcontext& out) {
    out = contexts_[device].load(std::memory_order_acquire);
    if (out != nullptr) return 0;
    // Racing threads get the same context. It is never released, so the count does not matter.
    if (const Status status = api_.cuDevicePrimaryCtxRetain(&out, device)) return status;
    contexts_[device].store(out, std::memory_order_release);
    return 0;
  }

  Api api_;
  std::vector<std::atomic<CUcontext>> contexts_;
};

}  // namespace

std::unique_ptr<gpu::Calls> open() { return std::make_unique<CudaCalls>(); }

}  // namespace tensorshm::cuda
