#pragma once

#include <string>
#include <vector>

#include "backend/backend.hpp"

// Finds back ends. A GPU driver is loaded on first need, and a context is made only on a device
// that is used.

namespace tensorshm {

/// Throws Unsupported without a driver, and InvalidArgument for a device that is not there.
TENSORSHM_API Backend& backend_for(Device device);

/// With no device given: the calling thread's current GPU if there is one, else the host.
TENSORSHM_API Backend& backend_or_default(std::optional<Device> device);

/// The GPU whose context is current on this thread, else the host. It initialises no driver.
TENSORSHM_API Backend& backend_in_use();

/// The GPU that `stream` belongs to, or the host if there is no driver. Throws InvalidArgument
/// for a stream that the GPU's primary context cannot use.
Backend& backend_for(StreamRef stream);

/// Throws DeviceError if this process cannot see the region's GPU, or sees two with its UUID.
Backend& backend_for(const Region& region);

/// "GPU-<uuid>", or "MIG-<uuid>" for what is known or likely to be a MIG instance.
std::string describe_uuid(DeviceKind kind, const Id& uuid);

/// "cuda:0", or "cuda:GPU-<uuid>" if this process cannot see it.
std::string describe_device(const Region& region);

/// The GPU whose memory `pointer` is in, or the host.
TENSORSHM_API Device device_of(const void* pointer);

/// Which of "virtual_memory", "stream_waits" and "captured_waits" it has.
TENSORSHM_API std::vector<std::string> features_of(Backend& backend);

/// Throws Unsupported for a device whose shared memory ends with its creator.
void check_outlives_creator(
    Backend& backend, std::string_view what,
    std::string_view remedy = "pass transient=True, and keep that process alive");

}  // namespace tensorshm
