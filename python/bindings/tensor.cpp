// tensorshm.Tensor, and the protocols through which frameworks take it.

#include <array>
#include <cstring>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/tensor_owner.hpp"
#include "tensorshm/dlpack.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;
using Pair = std::pair<int, int>;

template <class Managed>
nb::object make_capsule(Tensor tensor, [[maybe_unused]] std::uint64_t flags = 0) {
  static constexpr const char* name =
      std::is_same_v<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";
  auto* managed = to_dlpack<Managed>(std::move(tensor));
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) managed->flags |= flags;
  PyObject* capsule = PyCapsule_New(managed, name, [](PyObject* self) {
    if (PyCapsule_IsValid(self, name) == 0) return;  // A consumer renamed it, and now owns it.
    auto* unconsumed = static_cast<Managed*>(PyCapsule_GetPointer(self, name));
    unconsumed->deleter(unconsumed);
  });
  if (capsule == nullptr) {
    managed->deleter(managed);
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

Pair dlpack_device(const Tensor& tensor) {
  const DLDevice device = to_dlpack(tensor.device());
  return {device.device_type, device.device_id};
}

Tensor host_copy(const Tensor& tensor) {
  if (tensor.device().is_gpu()) {
    throw nb::buffer_error("tensorshm does not copy GPU tensors out; clone the shared one");
  }
  if (!is_dense(tensor.shape(), tensor.strides())) {
    throw nb::buffer_error("tensorshm does not copy a view with gaps out; copy the shared one");
  }
  const auto copy = std::make_shared<std::vector<char>>(tensor.data<char>(),
                                                        tensor.data<char>() + tensor.nbytes());
  TensorView view = tensor.view();
  view.data = copy->data();
  return adopt(std::move(view), copy);
}

// The consumer's stream is not kept: its owner may destroy it first.
nb::object export_dlpack(const Tensor& tensor, std::optional<std::int64_t> stream,
                         std::optional<Pair> max_version, std::optional<Pair> device,
                         std::optional<bool> copy) {
  const DeviceKind kind = tensor.device().kind;
  // The default stream is 1 for CUDA and 0 for ROCm, which has no 1 or 2.
  const bool is_unknown = kind == DeviceKind::cuda ? stream == 0 : stream == 1 || stream == 2;
  if (stream && *stream != -1 && (kind == DeviceKind::cpu || *stream < 0 || is_unknown)) {
    fail<InvalidArgument>("DLPack does not allow stream={} for a tensor on {}; pass None", *stream,
                          to_string(tensor.device()));
  }
  if (device && *device != dlpack_device(tensor)) {
    throw nb::buffer_error("the tensor is on another device; take it there, then move it");
  }
  if (kind != DeviceKind::cpu && stream != -1) {
    detail::TensorOwner::of(tensor)->hand_over(tensor.device(), to_stream(stream.value_or(0)));
  }
  const bool versioned = max_version && max_version->first >= 1;
  if (!copy.value_or(false)) return to_capsule(tensor, versioned);
  if (!versioned) return to_capsule(host_copy(tensor), false);
  return make_capsule<DLManagedTensorVersioned>(host_copy(tensor), DLPACK_FLAG_BITMASK_IS_COPIED);
}

/// As in NumPy's array interface, or empty.
std::string type_string(DType dtype) {
  const detail::DTypeCode code = detail::to_code(dtype);
  const std::string_view kinds = "iuf  cb";  // By DLPack's code.
  if (code.code >= kinds.size() || kinds[code.code] == ' ' || dtype == DType::complex32) return {};
  return fmt::format("{}{}{}", code.bits == 8 ? '|' : '<', kinds[code.code], code.bits / 8);
}

nb::dict cuda_array_interface(const Tensor& tensor) {
  const std::string type = type_string(tensor.dtype());
  if (!tensor.device().is_gpu() || type.empty()) {
    throw nb::attribute_error(fmt::format("a {} tensor on {} has no __cuda_array_interface__",
                                          to_string(tensor.dtype()), to_string(tensor.device()))
                                  .c_str());
  }
  const auto address = tensor.nbytes() == 0 ? 0 : reinterpret_cast<std::uintptr_t>(tensor.data());
  nb::dict interface;
  interface["version"] = 3;
  interface["shape"] = to_tuple(tensor.shape());
  interface["typestr"] = type;
  interface["strides"] =
      to_tuple(tensor.strides(), static_cast<std::int64_t>(element_bytes(tensor.dtype())));
  interface["data"] = nb::make_tuple(address, !tensor.writable());
  interface["stream"] = nb::none();
  if (const auto stream = detail::TensorOwner::of(tensor)->own_stream()) {
    constexpr std::uintptr_t default_stream = 1;
    interface["stream"] =
        std::max(reinterpret_cast<std::uintptr_t>(stream->handle), default_stream);
  }
  return interface;
}

Tensor as_unsigned(const Tensor& tensor) {
  TensorView view = tensor.view();
  view.dtype = parse_dtype(fmt::format("uint{}", 8 * element_bytes(view.dtype)));
  return adopt(std::move(view), std::make_shared<Tensor>(tensor), tensor.writable());
}

std::string describe(const Tensor& tensor) {
  return fmt::format("<tensorshm.Tensor {} {} on {}{}>", to_string(tensor.dtype()),
                     nb::repr(to_tuple(tensor.shape())).c_str(), to_string(tensor.device()),
                     tensor.writable() ? "" : ", read-only");
}

}  // namespace

nb::object to_capsule(Tensor tensor, bool versioned) {
  return versioned ? make_capsule<DLManagedTensorVersioned>(std::move(tensor))
                   : make_capsule<DLManagedTensor>(std::move(tensor));
}

void bind_tensor(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{{
      {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
      {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
      {0, nullptr},
  }};
  nb::class_<Tensor>(module, "Tensor", nb::type_slots(slots.data()), nb::is_weak_referenceable(),
                     "Shared memory that any framework can take without a copy. It keeps the "
                     "memory alive.")
      .def_prop_ro("shape", [](const Tensor& self) { return to_tuple(self.shape()); })
      .def_prop_ro("strides", [](const Tensor& self) { return to_tuple(self.strides()); })
      .def_prop_ro("dtype", [](const Tensor& self) { return to_string(self.dtype()); })
      .def_prop_ro("device", [](const Tensor& self) { return to_string(self.device()); })
      .def_prop_ro("nbytes", &Tensor::nbytes)
      .def_prop_ro("data_ptr",
                   [](const Tensor& self) { return reinterpret_cast<std::uintptr_t>(self.data()); })
      .def_prop_ro("writable", &Tensor::writable)
      .def_prop_ro("__cuda_array_interface__", cuda_array_interface)
      .def("__dlpack__", export_dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", dlpack_device)
      .def("__array__",
           [](const Tensor& self, const nb::args&, const nb::kwargs&) {
             // NumPy comes here when the buffer protocol fails, and else makes an array of objects.
             fail<Unsupported>("NumPy cannot take {}; open it with a framework", describe(self));
           })
      .def("__getattr__",
           [](const Tensor& self, std::string_view name) -> nb::object {
             if (name == "__cuda_array_interface__") return cuda_array_interface(self);
             throw nb::attribute_error(
                 fmt::format(
                     "a tensorshm.Tensor only describes memory, and has no '{}'; to compute, "
                     "open it with framework='torch', 'numpy' or another",
                     name)
                     .c_str());
           })
      .def("__repr__", describe);
  module.def("as_unsigned", as_unsigned);
}

}  // namespace tensorshm::python
