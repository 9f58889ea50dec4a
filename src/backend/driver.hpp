#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/gpu/device.hpp"

namespace tensorshm::gpu {

/// One vendor's GPUs.
class Driver {
 public:
  /// Loads and initialises it on first use. Throws Unsupported if there is no driver or no GPU, and
  /// DeviceError in a child that was forked after that.
  static Driver& of(DeviceKind kind);

  DeviceKind kind() const { return calls_->vendor().kind; }
  /// By local ordinal; never empty.
  std::span<Backend* const> devices() const { return devices_; }
  /// The calling thread's current device, or 0.
  int current_index() const { return calls_->current_device(); }
  /// A default stream is the current device's.
  int index_of(StreamRef stream) const;
  /// Nothing for host memory.
  std::optional<int> index_of(const void* pointer) const;
  /// As the driver's list of visible devices takes it. Of a hidden device, that is a guess.
  std::string spell(const Id& uuid) const;

 private:
  explicit Driver(std::unique_ptr<Calls> calls);
  void note_uuid_clashes();

  std::unique_ptr<Calls> calls_;
  std::vector<std::unique_ptr<GpuDevice>> owned_;
  std::vector<Backend*> devices_;
  os::ForkStamp stamp_;
};

}  // namespace tensorshm::gpu
