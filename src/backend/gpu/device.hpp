#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "backend/gpu/calls.hpp"

namespace tensorshm::gpu {

/// One GPU of either vendor. Its context is made on first use, and is the one that frameworks use.
class GpuDevice final : public Backend {
 public:
  GpuDevice(Calls& calls, int index);

  Device device() const override { return {kind_, index_}; }
  Id uuid() const override { return uuid_; }

  // In features.cpp.
  bool exports_memory() override;
  FlagWaits flag_waits() override;

  // In memory.cpp.
  std::uint64_t granularity_bytes() override;
  void check_room(std::uint64_t bytes) override;
  Range reserve(std::uint64_t bytes) override;
  void unreserve(Range range) noexcept override;
  os::Fd create(Range range) override;
  void map(Range range, const os::Fd& segment, Access access) override;
  void grant(Range whole, Access access) override;
  void unmap(Range range) noexcept override;
  void pin(Range range) override;
  bool can_reach(Backend& peer) override;

  // In raw_handles.cpp.
  RawAllocation allocate_raw(std::uint64_t bytes) override;
  void free_raw(Range range) noexcept override;
  RawAllocation export_raw(const void* pointer) override;
  Range open_raw(const RawHandle& handle) override;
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
  void synchronize() override;
  void drain() override;

  // In flags.cpp.
  void attach_flags(Range pages) override;
  void detach_flags(Range pages) noexcept override;
  void set_flag(StreamRef stream, std::uint32_t* flag, std::uint32_t value) override;
  void* flags_on_device(void* flags) override;
  void await_flag(StreamRef stream, std::uint32_t* flag) override;

 private:
  /// Enters the device on this thread, and puts the thread back as it was afterwards.
  class Scope {
   public:
    explicit Scope(GpuDevice& device) : calls_(device.calls_) {
      if (device.stamp_.inherited()) throw_forked(calls_.vendor().name);
      calls_.check(calls_.enter(device.index_, entered_), "use the GPU");
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { calls_.leave(entered_); }

   private:
    Calls& calls_;
    Calls::Entered entered_;
  };

  struct alignas(65536) FlagPage {
    std::array<std::uint32_t, 16384> words{};
  };

  enum class Answer : std::uint8_t { unknown, no, yes };

  /// What streams can do with flags.
  enum class FlagSupport : std::uint8_t { unknown, nothing, writes, writes_and_waits };

  /// For a call that gives something back, and so is made even if the device cannot be entered.
  template <class Call>
  void clean_up(const Call& call) noexcept {
    if (stamp_.inherited()) return;
    Calls::Entered entered;
    const bool is_in = calls_.enter(index_, entered) == 0 || calls_.enter(index_, entered) == 0;
    call();
    if (is_in) calls_.leave(entered);
  }

  bool is_offered(Status status, std::string_view action) const;
  bool try_exporting();
  FlagSupport flag_support();
  FlagSupport try_flags();
  StreamRef trial_stream();
  void check_with_descriptors(Status status, std::string_view action) const;
  void fail_unless_free(std::uint64_t bytes, bool failed_already) const;
  Range range_of(const void* inside) const;
  bool is_capturing(StreamRef stream) const;
  void launch(StreamRef stream, Kernels kernels, const char* name, long long words,
              void** arguments);
  Calls::Handle kernel(Kernels kernels, const char* name);

  Calls& calls_;
  DeviceKind kind_;
  int index_;
  Id uuid_{};
  os::ForkStamp stamp_;
  std::atomic<std::uint64_t> granularity_bytes_{0};
  std::mutex trial_mutex_;
  StreamRef trial_stream_;
  std::unique_ptr<FlagPage> trial_flags_;
  std::atomic<Answer> exports_{Answer::unknown};
  std::atomic<FlagSupport> flag_support_{FlagSupport::unknown};
  std::mutex module_mutex_;
  std::map<Kernels, Calls::Handle> modules_;
  std::map<std::string_view, Calls::Handle> kernels_;
};

}  // namespace tensorshm::gpu
