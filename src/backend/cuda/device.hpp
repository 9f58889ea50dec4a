#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "backend/backend.hpp"
#include "backend/cuda/context.hpp"

namespace tensorshm::cuda {

/// One GPU. Segments are virtual-memory allocations, exported as descriptors.
class CudaDevice final : public Backend {
 public:
  CudaDevice(const Api& api, int index);

  Device device() const override { return Device::cuda(index_); }
  Id uuid() const override { return uuid_; }

  // In memory.cpp.
  std::uint64_t granularity_bytes() override;
  void check_room(std::uint64_t bytes) override;
  Range reserve(std::uint64_t bytes) override;
  void unreserve(Range range) noexcept override;
  os::Fd create(Range range) override;
  void map(Range range, const os::Fd& segment, Access access) override;
  void seal(Range range, const os::Fd& segment, bool writable) override;
  void unmap(Range range) noexcept override;
  void pin(Range range) override;
  bool can_reach(Backend& peer) override;

  // In raw_handles.cpp.
  RawAllocation export_raw(const void* pointer) override;
  Range open_raw(const RawHandle& raw) override;
  void close_raw(Range range) noexcept override;

  // In launches.cpp.
  void copy_strided(StreamRef stream, void* to, const StridedSource& from) override;
  void signal(StreamRef stream, const Signal& signal) override;
  void transfer(StreamRef stream, const Transfer& job) override;

  // In streams.cpp.
  void zero(StreamRef stream, Range range) override;
  void copy(StreamRef stream, void* to, const void* from, std::uint64_t bytes) override;
  void copy_to_peer(StreamRef stream, Backend& peer, void* to, const void* from,
                    std::uint64_t bytes) override;
  StreamRef create_stream() override;
  bool owns(StreamRef stream) override;
  StreamFacts inspect(StreamRef stream) override;
  EventRef create_event() override;
  void destroy_event(EventRef event) noexcept override;
  void record(StreamRef stream, EventRef event) override;
  bool try_record(StreamRef stream, std::uint64_t stream_id, EventRef event) override;
  void hold_up(StreamRef stream, EventRef event) override;
  bool reached(EventRef event) override;
  void attach_flags(Range pages) override;
  void detach_flags(Range pages) noexcept override;
  void set_flag(StreamRef stream, std::uint32_t* flag, std::uint32_t value) override;
  void* flags_on_device(void* flags) override;
  bool has_stream_flags() override { return true; }
  void await_flag(StreamRef stream, std::uint32_t* flag) override;
  void synchronize() override;
  void drain() override;

 private:
  CUmemAllocationProp allocation_properties() const;
  void map_handle(Range range, CUmemGenericAllocationHandle handle, Access access);
  CUresult set_access(Range range, Access access) const;
  void check_with_descriptors(CUresult result, std::string_view action) const;
  void fail_unless_free(std::uint64_t bytes, bool failed_already) const;
  bool is_capturing(StreamRef stream) const;
  void launch(StreamRef stream, const char* code, const char* name, long long words,
              void** arguments);
  CUfunction kernel(const char* code, const char* name);

  const Api& api_;
  int index_;
  Id uuid_{};
  Context context_;
  std::atomic<std::uint64_t> granularity_bytes_{0};
  std::mutex module_mutex_;
  std::map<const char*, CUmodule> modules_;
  std::map<std::string_view, CUfunction> kernels_;
};

/// A default stream belongs to the current context.
int device_of(const Api& api, StreamRef stream);

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace tensorshm::cuda
