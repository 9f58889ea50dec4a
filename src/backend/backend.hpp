#pragma once

#include <memory>
#include <string>

#include "backend/flags.hpp"
#include "backend/kernels.hpp"
#include "backend/memory.hpp"
#include "backend/raw_handles.hpp"
#include "backend/streams.hpp"
#include "core/layout.hpp"
#include "tensorshm/error.hpp"

namespace tensorshm {

/// One device, with an interface for each of its jobs. Back ends live as long as the process. Any
/// thread may call anything, and finds its current device and its graph captures as they were.
class Backend {
 public:
  struct Jobs {
    std::unique_ptr<Memory> memory;
    std::unique_ptr<Kernels> kernels;
    std::unique_ptr<Streams> streams;
    /// Only GPUs have these two.
    std::unique_ptr<RawHandles> raw_handles{};
    std::unique_ptr<Flags> flags{};
  };

  Backend(Device device, Id uuid, Jobs jobs)
      : device_(device), uuid_(uuid), jobs_(std::move(jobs)) {}

  Device device() const { return device_; }
  Id uuid() const { return uuid_; }
  Placement placement() {
    check_own_uuid();
    return {device_.kind, uuid_, memory().granularity_bytes()};
  }
  /// Throws DeviceError if another device has the same UUID, so that it names neither.
  void check_own_uuid() const {
    if (!uuid_clash_.empty()) throw DeviceError(uuid_clash_);
  }
  /// Only before other threads can see it.
  void note_uuid_clash(std::string message) { uuid_clash_ = std::move(message); }

  Memory& memory() { return *jobs_.memory; }
  Kernels& kernels() { return *jobs_.kernels; }
  Streams& streams() { return *jobs_.streams; }
  RawHandles& raw_handles() {
    if (jobs_.raw_handles) return *jobs_.raw_handles;
    throw Unsupported("host memory has no raw handles; share it through the store");
  }
  Flags& flags() {
    if (jobs_.flags) return *jobs_.flags;
    throw Unsupported("the host has no streams");
  }
  FlagWaits flag_waits() { return jobs_.flags ? jobs_.flags->waits() : FlagWaits::none; }

 private:
  Device device_;
  Id uuid_;
  std::string uuid_clash_;
  Jobs jobs_;
};

}  // namespace tensorshm
