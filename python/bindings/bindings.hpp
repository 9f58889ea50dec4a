#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <span>

#include "gil.hpp"
#include "tensorshm/store.hpp"

namespace tensorshm::python {

void bind_tensor(nb::module_& module);
void bind_sources(nb::module_& module);
void bind_entry(nb::module_& module);
void bind_store(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_reference(nb::module_& module);
void bind_pool(nb::module_& module);
void bind_ipc(nb::module_& module);
void bind_message(nb::module_& module);
void bind_sender(nb::module_& module);
void bind_receiver(nb::module_& module);
void bind_group(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_replica(nb::module_& module);
void bind_batch_buffer(nb::module_& module);

/// Borrows the UTF-8 of a str. Throws InvalidArgument, saying `what` it should have been.
std::string_view text(nb::handle value, const char* what);

inline std::string_view to_name(nb::handle name) { return text(name, "a name"); }

std::filesystem::path to_path(const nb::bytes& encoded);
nb::bytes from_path(const std::filesystem::path& path);
Metadata to_metadata(const nb::dict& pairs);
nb::dict from_metadata(const Metadata& metadata);
nb::tuple to_tuple(std::span<const std::int64_t> dims, std::int64_t scale = 1);

inline std::optional<Device> to_device(std::optional<std::string_view> device) {
  return device ? std::optional(parse_device(*device)) : std::nullopt;
}

/// A write to a private page does no harm, so frameworks that ignore "read-only" get those.
inline Access to_access(bool writable, bool may_write) {
  return writable ? Access::write : may_write ? Access::copy_on_write : Access::read;
}

inline StreamRef to_stream(std::uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }

/// Throws NotFound, also for a key that is no str.
Tensor tensor_at(const TensorMap& map, nb::handle key);

/// A DLPack capsule that shares `tensor`, and lets go of it exactly once, consumed or not.
nb::object to_capsule(Tensor tensor, bool versioned);

/// The buffer protocol's slots for Tensor.
int get_buffer(PyObject* self, Py_buffer* view, int flags);
void release_buffer(PyObject* self, Py_buffer* view);

/// The dtype of a buffer-protocol format, in this machine's byte order. Throws Unsupported.
DType parse_buffer_format(std::string_view format, std::size_t item_bytes);

/// A framework's tensor, borrowed for a call.
struct Source {
  TensorView view;
  nb::object owner;
  bool read_only = false;
};

/// Many tensors that are borrowed for a `put`.
struct Batch {
  NamedViews views;
  nb::list storages;
};

/// The key, shape, dtype and strides of a spec.
using SpecFields = std::tuple<nb::handle, Dims, std::string_view, Dims>;

NamedSpecs to_specs(const std::vector<SpecFields>& fields);
/// Valid while the Sources live.
NamedViews to_views(const nb::list& keys, const nb::list& sources);

}  // namespace tensorshm::python
