#include "c/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "core/limits.hpp"
#include "core/text.hpp"
#include "tensorshm/dlpack.hpp"

namespace tensorshm::c {
namespace {

constexpr std::size_t max_options_bytes = 4096;

template <class T>
std::span<const T> array_of(const T* items, std::size_t count, const char* what) {
  return {count != 0 ? non_null(items, what) : items, count};
}

TensorView checked_view(const DLTensor& tensor) {
  if (tensor.ndim < 0 || std::cmp_greater(tensor.ndim, max_dimensions)) {
    fail<InvalidArgument>("`ndim` is {}, and must be from 0 to {}", tensor.ndim, max_dimensions);
  }
  array_of(tensor.shape, static_cast<std::size_t>(tensor.ndim), "shape");
  if (tensor.data == nullptr && tensor.byte_offset != 0) fail<InvalidArgument>("`data` is null");
  if (tensor.dtype.lanes == 0) fail<InvalidArgument>("`dtype.lanes` is 0; set it to 1");
  if (!to_optional_device(tensor.device)) fail<InvalidArgument>("`device` is not set");
  return from_dlpack(tensor);
}

TensorSpec checked_spec(DLTensor tensor) {
  tensor.data = nullptr;
  tensor.byte_offset = 0;
  tensor.device = {kDLCPU, 0};
  TensorView view = checked_view(tensor);
  return {std::move(view.shape), view.dtype, std::move(view.strides)};
}

template <class Named, class Convert>
Named convert_each(const tshm_named_tensor* tensors, std::size_t count, const char* what,
                   const Convert& convert) {
  check_tensor_count(count);
  Named named;
  named.reserve(count);
  for (const tshm_named_tensor& it : array_of(tensors, count, what)) {
    if (it.key == nullptr) fail<InvalidArgument>("the key of tensor {} is null", named.size());
    named.emplace_back(it.key, in_context([&] { return "the tensor " + quote(it.key); },
                                          [&] { return convert(it.tensor); }));
  }
  return named;
}

}  // namespace

void check_options(const void* options, std::size_t known_bytes, std::uint64_t known_flags) {
  const auto* bytes = static_cast<const char*>(options);
  std::size_t size = 0;
  std::memcpy(&size, bytes, sizeof size);
  if (size < known_bytes || size > max_options_bytes) {
    fail<InvalidArgument>("the options' `size` is {}; set it to the struct's sizeof", size);
  }
  if (std::any_of(bytes + known_bytes, bytes + size, [](char byte) { return byte != 0; })) {
    fail<Unsupported>("the options set a field that release {} lacks", TENSORSHM_RELEASE);
  }
  std::uint64_t flags = 0;
  std::memcpy(&flags, bytes + sizeof size, sizeof flags);
  if ((flags & ~known_flags) != 0) {
    fail<InvalidArgument>("this call does not take the flags {:#x}", flags & ~known_flags);
  }
}

Seconds to_timeout(double seconds) {
  if (seconds == TSHM_FOREVER || seconds == HUGE_VAL) return forever;
  if (!(seconds >= 0)) {
    fail<InvalidArgument>("a time-out is 0 or more seconds, or TSHM_FOREVER, not {}", seconds);
  }
  return Seconds(seconds);
}

std::optional<Device> to_optional_device(DLDevice device) {
  if (static_cast<int>(device.device_type) != 0) return from_dlpack(device);
  if (device.device_id != 0) fail<InvalidArgument>("the device has an id, and no `device_type`");
  return std::nullopt;
}

Metadata to_pairs(const tshm_pair* pairs, std::size_t count) {
  Metadata metadata;
  for (const tshm_pair& it : array_of(pairs, count, "metadata")) {
    if (it.key == nullptr || it.value == nullptr) {
      fail<InvalidArgument>("item {} of the metadata has a null key or value", &it - pairs);
    }
    if (!metadata.emplace(it.key, it.value).second) {
      fail<InvalidArgument>("the metadata has the key {} twice", quote(it.key));
    }
  }
  return metadata;
}

NamedViews to_named_views(const tshm_named_tensor* tensors, std::size_t count) {
  return convert_each<NamedViews>(tensors, count, "tensors", checked_view);
}

NamedSpecs to_named_specs(const tshm_named_tensor* specs, std::size_t count) {
  return convert_each<NamedSpecs>(specs, count, "specs", checked_spec);
}

std::optional<Device> device_of_specs(const tshm_named_tensor* specs, std::size_t count) {
  std::optional<Device> common;
  for (const tshm_named_tensor& it : std::span(specs, count)) {
    const std::optional<Device> device = to_optional_device(it.tensor.device);
    if (device && common && device != common) {
      fail<InvalidArgument>("the specs name both {} and {}; they must have one device",
                            to_string(*common), to_string(*device));
    }
    if (device) common = device;
  }
  return common;
}

void check_placement(const TensorMap& made, std::optional<Device> wanted, const char* decider) {
  if (!wanted || made.size() == 0) return;
  const Device actual = made.tensor(0).device();
  if (actual == wanted || Device{actual.kind, Device::current} == wanted) return;
  fail<InvalidArgument>("the specs are for {}, but the memory would be on {}; set `device` in {}",
                        to_string(*wanted), to_string(actual), decider);
}

}  // namespace tensorshm::c
