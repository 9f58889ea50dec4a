#pragma once

#include <cstddef>
#include <cstring>

#include "backend/gpu/calls.hpp"
#include "backend/hip/api.hpp"

// What differs between versions of HIP. The runtime's version decides, and not that of the headers,
// which need not be the same.

namespace tensorshm::hip {

/// hipMemAllocationProp from 5.3 on.
struct AllocationProperties {
  hipMemAllocationType type;
  hipMemAllocationHandleType handle_type;
  hipMemLocation location;
  void* windows_metadata;
  unsigned char compression;
  unsigned char for_rdma;
  unsigned short usage;
};

/// The same before.
struct OldAllocationProperties {
  unsigned char compression;
  hipMemLocation location;
  hipMemAllocationHandleType handle_type;
  hipMemAllocationType type;
  unsigned short usage;
  void* windows_metadata;
};

using PropertiesInHeaders =
    std::conditional_t < HIP_VERSION<50'300'000, OldAllocationProperties, AllocationProperties>;
static_assert(sizeof(hipMemAllocationProp) == sizeof(PropertiesInHeaders) &&
              offsetof(hipMemAllocationProp, type) == offsetof(PropertiesInHeaders, type) &&
              offsetof(hipMemAllocationProp, location) == offsetof(PropertiesInHeaders, location));

/// Those of memory that can be exported as a descriptor.
inline hipMemAllocationProp shareable(gpu::AllocationKind kind, Version version) {
  const hipMemLocation location{hipMemLocationTypeDevice, kind.device};
  const unsigned char for_rdma = kind.for_rdma ? 1 : 0;
  const hipMemAllocationHandleType as_descriptor = hipMemHandleTypePosixFileDescriptor;
  const hipMemAllocationType pinned = hipMemAllocationTypePinned;
  const OldAllocationProperties old{0, location, as_descriptor, pinned, 0, nullptr};
  const AllocationProperties now{pinned, as_descriptor, location, nullptr, 0, for_rdma, 0};
  hipMemAllocationProp properties{};
  static_assert(sizeof old == sizeof properties && sizeof now == sizeof properties);
  std::memcpy(&properties, version < Version{5, 3} ? static_cast<const void*>(&old) : &now,
              sizeof properties);
  return properties;
}

inline void* import_argument(int& fd, Version version) {
  return version < Version{7, 1} ? &fd : reinterpret_cast<void*>(std::intptr_t{fd});
}

/// Version 6 renamed the first field, and put "unregistered" in front of its values.
inline gpu::PointerFacts::Kind kind_of(const hipPointerAttribute_t& attributes, Version version) {
  using enum gpu::PointerFacts::Kind;
  int type = 0;
  std::memcpy(&type, &attributes, sizeof type);
  if (version.major < 6) ++type;
  if (attributes.isManaged != 0) return managed;
  if (type == 0) return unknown;
  return type == 1 ? host : device;
}

}  // namespace tensorshm::hip
