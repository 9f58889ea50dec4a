// Borrows other frameworks' tensors.

#include <fmt/ranges.h>

#include "backend/devices.hpp"
#include "backend/event.hpp"
#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "tensorshm/dlpack.hpp"

namespace tensorshm::python {
namespace {

// The capsule is not consumed: it stays the owner, and its destructor lets go of the tensor.
Source borrow_capsule(const nb::object& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    return {from_dlpack(static_cast<const DLManagedTensor*>(managed)->dl_tensor), capsule};
  }
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") == 0) {
    fail<InvalidArgument>("its __dlpack__ did not return a fresh DLPack capsule");
  }
  const auto* managed = static_cast<const DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    fail<Unsupported>("DLPack version {} is not supported", managed->version.major);
  }
  return {from_dlpack(managed->dl_tensor), capsule,
          (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0};
}

// PyTorch lets a storage shrink under its tensors.
bool fits_in_storage(const TensorView& view, std::uint64_t storage_bytes, std::uint64_t offset) {
  const std::uint64_t reach = reach_bytes(view.shape, view.strides, view.dtype);
  return reach == 0 || offset * element_bytes(view.dtype) + reach <= storage_bytes;
}

Source borrow_in_storage(const nb::object& capsule, std::uint64_t storage_bytes,
                         std::uint64_t offset) {
  Source source = borrow_capsule(capsule);
  if (!fits_in_storage(source.view, storage_bytes, offset))
    fail<InvalidArgument>("its storage was freed or shrunk, as FSDP does; gather it first");
  return source;
}

/// DLPack 1.3's table of a tensor class's functions, which older headers lack.
struct ExchangeApi {
  DLPackVersion version;
  std::array<void*, 4> unused;
  int (*describe)(void* tensor, DLTensor* out);
};

/// Borrows `tensors` in one pass, with no Python object for each. Nothing unless all are PyTorch
/// tensors of one class, on the device of `like`, with no lazy sign or conjugation.
std::optional<Batch> borrow_alike(const nb::list& keys, const nb::list& tensors, const Source& like,
                                  const nb::capsule& functions) {
  const auto& api = *static_cast<const ExchangeApi*>(functions.data("dlpack_exchange_api"));
  if (api.version.major != DLPACK_MAJOR_VERSION || api.describe == nullptr) return std::nullopt;
  const nb::handle kind = tensors[0].type();
  const auto method = [&](const char* name) -> nb::object { return kind.attr(name); };
  const nb::object is_conj = method("is_conj");
  const nb::object is_neg = method("is_neg");
  const nb::object storage_of = method("untyped_storage");
  const nb::object offset_of = method("storage_offset");
  const nb::object bytes_of = storage_of(tensors[0]).type().attr("nbytes");
  Batch batch;
  batch.views.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    if (!tensor.type().is(kind) || nb::cast<bool>(is_neg(tensor))) return std::nullopt;
    DLTensor described{};
    if (api.describe(tensor.ptr(), &described) != 0) throw nb::python_error();
    const TensorView& view =
        batch.views.emplace_back(text(keys[batch.views.size()], "a key"), from_dlpack(described))
            .second;
    const nb::object storage = storage_of(tensor);
    batch.storages.append(storage);
    if (view.device != like.view.device ||
        (described.dtype.code == kDLComplex && nb::cast<bool>(is_conj(tensor))) ||
        !fits_in_storage(view, nb::cast<std::uint64_t>(bytes_of(storage)),
                         nb::cast<std::uint64_t>(offset_of(tensor)))) {
      return std::nullopt;
    }
  }
  return batch;
}

Dims in_elements(Dims stride_bytes, DType dtype) {
  const auto item_bytes = static_cast<std::int64_t>(element_bytes(dtype));
  for (std::int64_t& stride : stride_bytes) {
    if (stride % item_bytes != 0) {
      fail<InvalidArgument>("its strides are not whole elements; make a contiguous copy");
    }
    stride /= item_bytes;
  }
  return stride_bytes;
}

Source borrow_buffer(nb::handle exporter) {
  const nb::object memory = nb::steal(PyMemoryView_FromObject(exporter.ptr()));
  if (!memory.is_valid()) throw nb::python_error();
  Py_buffer buffer{};
  if (PyObject_GetBuffer(memory.ptr(), &buffer, PyBUF_FULL_RO) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&buffer, PyBuffer_Release);
  if (buffer.suboffsets != nullptr) fail<Unsupported>("its buffer is indirect; make a copy");
  const DType dtype = parse_buffer_format(buffer.format, static_cast<std::size_t>(buffer.itemsize));
  return {{buffer.buf, Dims(buffer.shape, buffer.shape + buffer.ndim), dtype, Device::cpu(),
           in_elements(Dims(buffer.strides, buffer.strides + buffer.ndim), dtype)},
          memory,
          buffer.readonly != 0};
}

Source borrow_pointer(std::uintptr_t address, Dims shape, std::string_view dtype_name,
                      Dims stride_bytes, bool maybe_gpu, nb::object owner, bool read_only) {
  const auto* data = reinterpret_cast<const void*>(address);
  const DType dtype = parse_dtype(dtype_name);
  Device device = Device::cpu();
  if (maybe_gpu) {
    device = data != nullptr ? device_of(data) : backend_or_default(Device::cuda()).device();
  }
  return {{data, std::move(shape), dtype, device, in_elements(std::move(stride_bytes), dtype)},
          std::move(owner),
          read_only};
}

}  // namespace

void bind_sources(nb::module_& module) {
  nb::class_<Source>(module, "Source")
      .def_ro("read_only", &Source::read_only)
      .def("reinterpret",
           [](Source& self, std::string_view name) {
             const DType dtype = parse_dtype(name);
             if (element_bytes(dtype) != element_bytes(self.view.dtype))
               fail<InvalidArgument>("{} has another size", name);
             self.view.dtype = dtype;
           })
      .def_prop_ro("shape", [](const Source& self) { return to_tuple(self.view.shape); })
      .def_prop_ro("dtype", [](const Source& self) { return to_string(self.view.dtype); })
      .def_prop_ro("device", [](const Source& self) { return to_string(self.view.device); });
  module.def("borrow_capsule", borrow_capsule);
  module.def("borrow_in_storage", borrow_in_storage);
  nb::class_<Batch>(module, "Batch");  // NOLINT(bugprone-unused-raii): it registers the class.
  module.def("borrow_alike", borrow_alike);
  module.def("borrow_buffer", borrow_buffer);
  module.def("borrow_pointer", borrow_pointer);
  module.def(
      "wait_for_stream",
      [](std::string_view device, std::uintptr_t stream) {
        wait_for_stream(parse_device(device), to_stream(stream));
      },
      WithoutGil());
  module.def(
      "gpu_features",
      [](std::string_view device) { return features_of(backend_for(parse_device(device))); },
      WithoutGil());
  module.def(
      "resolve_device",
      [](std::optional<std::string_view> device) {
        const Backend& backend = backend_or_default(to_device(device));
        return std::pair(to_string(backend.device()),
                         fmt::format("{:02x}", fmt::join(backend.uuid(), "")));
      },
      nb::arg("device").none(), WithoutGil());
}

}  // namespace tensorshm::python
