#include <algorithm>
#include <bit>
#include <list>

#include "backend/hip/compiler.hpp"
#include "backend/hip/conventions.hpp"
#include "backend/hip/hip.hpp"

namespace tensorshm::hip {
namespace {

using gpu::Fault;
using gpu::Status;

// Only later versions know the default stream's second handle.
hipStream_t native(StreamRef stream) {
  const bool is_legacy = number_of_stream(stream) == legacy_stream;
  return is_legacy ? nullptr : static_cast<hipStream_t>(stream.handle);
}
hipEvent_t native(EventRef event) { return static_cast<hipEvent_t>(event.handle); }

class HipCalls final : public gpu::Calls {
  using Memory = hipMemGenericAllocationHandle_t;

 public:
  // A capture leaves out a stream's waits for memory, and runs them at once. Mapping memory waits
  // for the default stream, so a wait there would stop every get().
  gpu::Vendor vendor() const override { return {DeviceKind::hip, "HIP", "hip", false}; }
  Fault classify(Status status) const override {
    switch (status) {
      case hipErrorNotReady:
        return Fault::not_ready;
      case hipErrorInvalidValue:
      case hipErrorInvalidDevice:
      case hipErrorInvalidDevicePointer:
        return Fault::refused;
      case hipErrorOutOfMemory:
        return Fault::out_of_memory;
      case hipErrorNotSupported:
      case hipErrorNoDevice:
      case hipErrorNoBinaryForGpu:
        return Fault::unsupported;
      default:
        return Fault::other;
    }
  }
  std::string describe(Status status) const override { return api_.describe(status); }

  int device_count() const override { return api_.device_count; }
  // It is 16 hex digits as text. Some cards have none, and go by their place on the bus.
  Status uuid(int device, Id& out) override {
    static_assert(sizeof out == sizeof(hipUUID));
    const Status status = quiet(api_.hipDeviceGetUuid(reinterpret_cast<hipUUID*>(&out), device));
    const auto is_filler = [](std::uint8_t it) { return it == 0 || it == '0' || it == 'X'; };
    if (status != 0 || !std::ranges::all_of(out, is_filler)) return status;
    out = {};
    return quiet(api_.hipDeviceGetPCIBusId(reinterpret_cast<char*>(&out), sizeof out, device));
  }
  // Runtimes before 6 are not relied on to say whether a device has ever had work.
  Status is_in_use(int device, bool& out) override {
    out = true;
    if (api_.version.major < 6 || api_.hipDevicePrimaryCtxGetState == nullptr) return 0;
    unsigned flags = 0;
    int active = 0;
    const Status status = quiet(api_.hipDevicePrimaryCtxGetState(device, &flags, &active));
    out = active != 0;
    return status;
  }
  int current_device() override {
    int device = 0;
    return quiet(api_.hipGetDevice(&device)) == 0 ? device : 0;
  }
  Status enter(int device, Entered& out) override {
    if (const int current = current_device(); current != device) {
      if (const Status status = quiet(api_.hipSetDevice(device))) return status;
      out.previous = current;
    }
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
    quiet(api_.hipThreadExchangeStreamCaptureMode(&mode));
    out.capture_mode = mode;
    return 0;
  }
  void leave(const Entered& entered) noexcept override {
    auto mode = static_cast<hipStreamCaptureMode>(entered.capture_mode);
    quiet(api_.hipThreadExchangeStreamCaptureMode(&mode));
    if (entered.previous) quiet(api_.hipSetDevice(*entered.previous));
  }
  Status can_reach(int device, int peer, int& out) override {
    return quiet(api_.hipDeviceCanAccessPeer(&out, device, peer));
  }
  Status memory_info(std::size_t& free, std::size_t& total) override {
    return quiet(api_.hipMemGetInfo(&free, &total));
  }
  Status inspect(const void* pointer, gpu::PointerFacts& out) override {
    hipPointerAttribute_t attributes{};
    const Status status = quiet(api_.hipPointerGetAttributes(&attributes, pointer));
    if (status != 0) return status == hipErrorInvalidValue ? 0 : status;  // Unknown, before 6.
    out.kind = kind_of(attributes, api_.version);
    out.device = attributes.device;
    quiet(api_.hipPointerGetAttribute(&out.id, HIP_POINTER_ATTRIBUTE_BUFFER_ID,
                                      const_cast<void*>(pointer)));
    return 0;
  }

  // Runtimes declare it long before it works.
  Status may_export(int /*device*/, bool& out) override {
    out = true;
    return 0;
  }
  Status may_offer_rdma(int /*device*/, bool& out) override {
    out = api_.version >= Version{5, 3};
    return 0;
  }
  Status granularity(gpu::AllocationKind kind, std::size_t& out) override {
    const hipMemAllocationProp properties = shareable(kind, api_.version);
    return quiet(
        api_.hipMemGetAllocationGranularity(&out, &properties, hipMemAllocationGranularityMinimum));
  }
  Status reserve(std::size_t bytes, void*& out) override {
    constexpr std::size_t large_page_bytes = 2 << 20;
    return quiet(api_.hipMemAddressReserve(&out, bytes, large_page_bytes, nullptr, 0));
  }
  Status unreserve(Range range) override {
    return quiet(api_.hipMemAddressFree(range.data(), range.size()));
  }
  Status create(gpu::AllocationKind kind, std::size_t bytes, Handle& out) override {
    const hipMemAllocationProp properties = shareable(kind, api_.version);
    return quiet(api_.hipMemCreate(reinterpret_cast<Memory*>(&out), bytes, &properties, 0));
  }
  Status release(Handle memory) override {
    return quiet(api_.hipMemRelease(static_cast<Memory>(memory)));
  }
  Status export_fd(Handle memory, int& out) override {
    return quiet(api_.hipMemExportToShareableHandle(&out, static_cast<Memory>(memory),
                                                    hipMemHandleTypePosixFileDescriptor, 0));
  }
  Status import_fd(int fd, Handle& out) override {
    return quiet(api_.hipMemImportFromShareableHandle(reinterpret_cast<Memory*>(&out),
                                                      import_argument(fd, api_.version),
                                                      hipMemHandleTypePosixFileDescriptor));
  }
  Status map(Range range, Handle memory) override {
    return quiet(api_.hipMemMap(range.data(), range.size(), 0, static_cast<Memory>(memory), 0));
  }
  Status unmap(Range range) override { return quiet(api_.hipMemUnmap(range.data(), range.size())); }
  Status set_access(std::span<const int> devices, Range range, bool writable) override {
    const auto flags = writable ? hipMemAccessFlagsProtReadWrite : hipMemAccessFlagsProtRead;
    std::vector<hipMemAccessDesc> rights;
    rights.reserve(devices.size());
    for (const int device : devices) rights.push_back({{hipMemLocationTypeDevice, device}, flags});
    return quiet(api_.hipMemSetAccess(range.data(), range.size(), rights.data(), rights.size()));
  }

  Status allocate(std::size_t bytes, void*& out) override {
    return quiet(api_.hipMalloc(&out, bytes));
  }
  Status free(void* base) override { return quiet(api_.hipFree(base)); }
  Status range_of(const void* inside, void*& base, std::size_t& bytes) override {
    return quiet(api_.hipMemGetAddressRange(&base, &bytes, const_cast<void*>(inside)));
  }
  Status export_raw(const void* base, RawHandle& out) override {
    hipIpcMemHandle_t handle{};
    const Status status = quiet(api_.hipIpcGetMemHandle(&handle, const_cast<void*>(base)));
    out = std::bit_cast<RawHandle>(handle);
    return status;
  }
  // The one flag that it takes, for peer access, went from 0 to 1 during version 5.
  Status open_raw(const RawHandle& handle, void*& out) override {
    const auto raw = std::bit_cast<hipIpcMemHandle_t>(handle);
    const Status status = quiet(api_.hipIpcOpenMemHandle(&out, raw, 1));
    if (status != hipErrorInvalidValue || api_.version.major > 5) return status;
    return quiet(api_.hipIpcOpenMemHandle(&out, raw, 0));
  }
  Status close_raw(void* base) override { return quiet(api_.hipIpcCloseMemHandle(base)); }
  Status register_host(Range range, gpu::HostUse use) override {
    constexpr unsigned read_only = 0x8;  // hipHostRegisterReadOnly, which older headers lack.
    const unsigned flags = hipHostRegisterPortable |
                           (use == gpu::HostUse::kernels ? hipHostRegisterMapped : 0) |
                           (use == gpu::HostUse::reading ? read_only : 0);
    return quiet(api_.hipHostRegister(range.data(), range.size(), flags));
  }
  Status unregister_host(void* base) override { return quiet(api_.hipHostUnregister(base)); }
  Status host_on_device(void* host, void*& out) override {
    return quiet(api_.hipHostGetDevicePointer(&out, host, 0));
  }

  Status zero(StreamRef stream, Range range) override {
    return quiet(api_.hipMemsetD8Async(range.data(), 0, range.size(), native(stream)));
  }
  Status copy(StreamRef stream, void* to, const void* from, std::size_t bytes) override {
    return quiet(api_.hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, native(stream)));
  }
  Status copy_between(StreamRef stream, int to_device, void* to, int from_device, const void* from,
                      std::size_t bytes) override {
    return quiet(api_.hipMemcpyPeerAsync(to, to_device, from, from_device, bytes, native(stream)));
  }
  Status load(gpu::Module module, Handle& out) override {
    std::vector<char> code = compile(api_, module);
    const std::lock_guard lock(code_mutex_);
    return quiet(api_.hipModuleLoadData(reinterpret_cast<hipModule_t*>(&out),
                                        code_.emplace_back(std::move(code)).data()));
  }
  Status find_kernel(Handle module, const char* name, Handle& out) override {
    return quiet(api_.hipModuleGetFunction(reinterpret_cast<hipFunction_t*>(&out),
                                           static_cast<hipModule_t>(module), name));
  }
  Status launch(StreamRef stream, Handle kernel, unsigned blocks, unsigned threads,
                void** arguments) override {
    return quiet(api_.hipModuleLaunchKernel(static_cast<hipFunction_t>(kernel), blocks, 1, 1,
                                            threads, 1, 1, 0, native(stream), arguments, nullptr));
  }
  Status write_flag(StreamRef stream, void* on_device, std::uint32_t value) override {
    return quiet(api_.hipStreamWriteValue32(native(stream), on_device, value, 0));
  }
  Status await_flag(StreamRef stream, void* on_device) override {
    return quiet(
        api_.hipStreamWaitValue32(native(stream), on_device, 1, hipStreamWaitValueGte, ~0U));
  }

  Status create_stream(StreamRef& out) override {
    return quiet(api_.hipStreamCreateWithFlags(reinterpret_cast<hipStream_t*>(&out.handle),
                                               hipStreamNonBlocking));
  }
  Status home_of(StreamRef stream, gpu::StreamHome& out) override {
    out = {api_.hipGetStreamDeviceId(native(stream))};
    return out.device >= 0 ? 0 : quiet(hipErrorInvalidHandle);
  }
  Status is_capturing(StreamRef stream, bool& out) override {
    hipStreamCaptureStatus capture = hipStreamCaptureStatusNone;
    const Status status = quiet(api_.hipStreamIsCapturing(native(stream), &capture));
    out = status == hipErrorStreamCaptureImplicit || capture != hipStreamCaptureStatusNone;
    return out ? 0 : status;
  }
  // Destroying a stream waits for its work here, so a later one with its handle is as good as it.
  Status stream_id(StreamRef stream, std::uint64_t& out) override {
    static std::atomic<std::uint64_t> threads{0};
    thread_local const std::uint64_t of_this_thread = std::uint64_t{1} << 62 | ++threads;
    out = std::max(number_of_stream(stream), legacy_stream);
    if (out == legacy_stream) out = std::uint64_t{1} << 61 | current_device();
    if (out == per_thread_stream) out = of_this_thread;
    return 0;
  }
  Status create_event(EventRef& out) override {
    return quiet(api_.hipEventCreateWithFlags(reinterpret_cast<hipEvent_t*>(&out.handle),
                                              hipEventDisableTiming));
  }
  Status destroy_event(EventRef event) override {
    return quiet(api_.hipEventDestroy(native(event)));
  }
  Status record(StreamRef stream, EventRef event) override {
    return quiet(api_.hipEventRecord(native(event), native(stream)));
  }
  Status wait_event(StreamRef stream, EventRef event) override {
    return quiet(api_.hipStreamWaitEvent(native(stream), native(event), 0));
  }
  Status query(EventRef event) override { return quiet(api_.hipEventQuery(native(event))); }
  Status synchronize() override { return quiet(api_.hipDeviceSynchronize()); }

 private:
  /// A failure becomes the thread's last error, which a framework would take for its own.
  Status quiet(hipError_t status) const {
    if (status != hipSuccess) [[maybe_unused]]
      const hipError_t cleared = api_.hipGetLastError();
    return status;
  }

  Api api_;
  std::mutex code_mutex_;
  std::list<std::vector<char>> code_;  // The runtime reads it as late as a kernel's first launch.
};

}  // namespace

std::unique_ptr<gpu::Calls> open() { return std::make_unique<HipCalls>(); }

}  // namespace tensorshm::hip
