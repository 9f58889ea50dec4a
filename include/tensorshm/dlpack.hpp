#pragma once

#include <memory>
#include <string>
#include <type_traits>

// An installation has DLPack's header beside this one, for programs that have not included theirs.
#include "dlpack/dlpack.h"
#include "tensorshm/tensor.hpp"

namespace tensorshm {

inline DLDevice to_dlpack(Device device) {
  if (!device.is_gpu()) return {kDLCPU, 0};
  return {device.kind == DeviceKind::cuda ? kDLCUDA : kDLROCM, device.index};
}

/// Throws Unsupported for devices other than the host, CUDA and ROCm.
inline Device from_dlpack(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
      return Device::cpu();
    case kDLCUDA:
    case kDLCUDAManaged:
      return Device::cuda(device.device_id);
    case kDLROCM:
      return Device::hip(device.device_id);
    default:
      throw Unsupported("DLPack device type " + std::to_string(device.device_type) +
                        " is not supported; move the tensor to the host or a GPU");
  }
}

namespace detail {

/// Its shape and strides live as long as the tensor's memory does.
inline DLTensor describe(const Tensor& tensor) {
  const DTypeCode code = to_code(tensor.dtype());
  return {tensor.data(),
          to_dlpack(tensor.device()),
          static_cast<std::int32_t>(tensor.shape().size()),
          {code.code, code.bits, code.lanes},
          const_cast<std::int64_t*>(tensor.shape().data()),
          const_cast<std::int64_t*>(tensor.strides().data()),
          0};
}

}  // namespace detail

/// Shares `tensor` until the result's deleter is called, which any thread may do. `Managed` may
/// also be the older DLManagedTensor, which cannot say that it is read-only.
template <class Managed = DLManagedTensorVersioned>
Managed* to_dlpack(Tensor tensor) {
  struct Export {
    Managed managed;
    Tensor tensor;
  };
  auto* exported = new Export{{}, std::move(tensor)};
  const Tensor& kept = exported->tensor;
  Managed& managed = exported->managed;
  managed.manager_ctx = exported;
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  managed.dl_tensor = detail::describe(kept);
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = kept.writable() ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY;
  }
  return &managed;
}

/// Borrows the memory. Throws Unsupported or InvalidArgument.
inline TensorView from_dlpack(const DLTensor& tensor) {
  if (tensor.ndim < 0) throw InvalidArgument("a DLPack tensor has a negative number of dimensions");
  return {static_cast<const char*>(tensor.data) + tensor.byte_offset,
          Dims(tensor.shape, tensor.shape + tensor.ndim),
          detail::from_code({tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes}),
          from_dlpack(tensor.device),
          tensor.strides != nullptr ? Dims(tensor.strides, tensor.strides + tensor.ndim) : Dims()};
}

/// Takes over a DLManagedTensorVersioned or a DLManagedTensor, also when it throws.
template <class Managed>
Tensor from_dlpack(Managed* managed) {
  std::shared_ptr<Managed> owner(managed, [](Managed* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  bool writable = true;
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      throw Unsupported("DLPack version " + std::to_string(managed->version.major) +
                        " is not supported; export version 1");
    }
    writable = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0;
  }
  return adopt(from_dlpack(managed->dl_tensor), std::move(owner), writable);
}

}  // namespace tensorshm
