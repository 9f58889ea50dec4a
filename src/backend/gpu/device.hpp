#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backend/gpu/calls.hpp"

namespace tensorshm::gpu {

/// One GPU of either vendor: what the jobs of its back end share. Its context is made on first use,
/// and is the one that frameworks use.
class GpuDevice {
 public:
  /// `all` has the vendor's devices by index, and is complete before any is used.
  GpuDevice(Calls& calls, int index, const std::vector<Backend*>& all);

  Backend& backend() { return backend_; }
  Device device() const { return backend_.device(); }
  Calls& calls() const { return calls_; }
  int index() const { return index_; }
  const std::vector<Backend*>& all() const { return all_; }
  /// Whether this process is a child that was forked after the driver was initialised.
  bool is_inherited() const { return stamp_.inherited(); }

  /// For a call that gives something back, and so is made even if the device cannot be entered.
  template <class Call>
  void clean_up(const Call& call) noexcept {
    if (is_inherited()) return;
    Calls::Entered entered;
    const bool is_in = calls_.enter(index_, entered) == 0 || calls_.enter(index_, entered) == 0;
    call();
    if (is_in) calls_.leave(entered);
  }
  void check_with_descriptors(Status status, std::string_view action) const;
  /// Throws OutOfMemory with the device's figures if `bytes` do not fit, or were refused already.
  void fail_unless_free(std::uint64_t bytes, bool failed_already) const;

  // What a GPU can do is found out once, by trying, with the mutex held.
  std::mutex& trial_mutex() { return trial_mutex_; }
  StreamRef trial_stream();
  /// False if the driver lacks the call. Throws for any other failure.
  bool is_offered(Status status, std::string_view action) const;

 private:
  Calls& calls_;
  int index_;
  const std::vector<Backend*>& all_;
  os::ForkStamp stamp_;
  std::mutex trial_mutex_;
  StreamRef trial_stream_;
  Backend backend_;
};

/// Enters the device on this thread, and puts the thread back as it was afterwards.
class Scope {
 public:
  explicit Scope(const GpuDevice& gpu) : calls_(gpu.calls()) {
    if (gpu.is_inherited()) throw_forked(calls_.vendor().name);
    calls_.check(calls_.enter(gpu.index(), entered_), "use the GPU");
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { calls_.leave(entered_); }

 private:
  Calls& calls_;
  Calls::Entered entered_;
};

/// The base of a GPU's implementation of one interface.
template <class Interface>
class Job : public Interface {
 public:
  explicit Job(GpuDevice& gpu) : gpu_(gpu), calls_(gpu.calls()), index_(gpu.index()) {}

 protected:
  GpuDevice& gpu_;
  Calls& calls_;
  int index_;
};

std::unique_ptr<Memory> make_memory(GpuDevice& gpu);
std::unique_ptr<Kernels> make_kernels(GpuDevice& gpu);
std::unique_ptr<Streams> make_streams(GpuDevice& gpu);
std::unique_ptr<RawHandles> make_raw_handles(GpuDevice& gpu);
std::unique_ptr<Flags> make_flags(GpuDevice& gpu);

}  // namespace tensorshm::gpu
