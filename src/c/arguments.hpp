#pragma once

#include <optional>
#include <type_traits>

#include "core/fail.hpp"
#include "tensorshm/entry.hpp"
#include "tensorshm/tensorshm.h"
#include "tensorshm/timeout.hpp"

// Checks what a C caller gives, and turns it into the library's types.

namespace tensorshm::c {

template <class T>
T* non_null(T* pointer, const char* what) {
  if (pointer == nullptr) fail<InvalidArgument>("`{}` is null", what);
  return pointer;
}

/// Where a call puts its result, which stays zero if the call fails.
template <class T>
T& cleared(T* result, const char* what) {
  return *non_null(result, what) = T{};
}

/// For a result that the caller may not want.
template <class T>
void give(T* result, std::type_identity_t<T> value) {
  if (result != nullptr) *result = value;
}

void check_options(const void* options, std::size_t known_bytes, std::uint64_t known_flags);

/// Takes null, and the struct of a later release whose further fields are all zero.
template <class Options>
Options read_options(const Options* given, std::uint64_t known_flags) {
  // A later field must not lie in what is padding today, which a caller need not have zeroed.
  static_assert(std::has_unique_object_representations_v<Options>);
  if (given == nullptr) return {};
  check_options(given, sizeof(Options), known_flags);
  return *given;
}

Seconds to_timeout(double seconds);
std::optional<Device> to_optional_device(DLDevice device);
Metadata to_pairs(const tshm_pair* pairs, std::size_t count);
NamedViews to_named_views(const tshm_named_tensor* tensors, std::size_t count);
NamedSpecs to_named_specs(const tshm_named_tensor* specs, std::size_t count);

/// The device that they name, if any does. They must have passed to_named_specs().
std::optional<Device> device_of_specs(const tshm_named_tensor* specs, std::size_t count);

/// Keeps a caller who asked for one device from writing through a pointer to another.
void check_placement(const TensorMap& made, std::optional<Device> wanted, const char* decider);

}  // namespace tensorshm::c
