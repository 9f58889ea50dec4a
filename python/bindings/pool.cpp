#include "tensorshm/pool.hpp"

#include "bindings.hpp"
#include "memory/pool/core.hpp"
#include "memory/pool/framework_allocator.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;

void record_stream(const Pool& pool, const void* address, std::uintptr_t stream, nb::handle owner) {
  if (address == nullptr) return;  // An empty tensor has no block.
  const std::shared_ptr<void> kept = keep_alive(owner);
  const Unlocked unlocked;
  detail::PoolCore::of(pool).record_stream(address, to_stream(stream), kept);
}

Tensor empty(const Pool& pool, Dims shape, std::string_view dtype, std::uintptr_t stream,
             nb::handle stream_owner) {
  Tensor tensor = without_gil(
      [&] { return pool.empty(to_stream(stream), {std::move(shape), parse_dtype(dtype)}); });
  if (!stream_owner.is_none()) record_stream(pool, tensor.data(), stream, stream_owner);
  return tensor;
}

}  // namespace

void bind_pool(nb::module_& module) {
  nb::class_<Pool>(module, "Pool")
      .def("device", [](const Pool& self) { return to_string(self.device()); })
      .def("empty", empty, "shape"_a, "dtype"_a, "stream"_a, "stream_owner"_a.none())
      .def(
          "record_stream",
          [](const Pool& self, const Source& source, std::uintptr_t stream, nb::handle owner) {
            record_stream(self, source.view.data, stream, owner);
          },
          "source"_a, "stream"_a, "stream_owner"_a.none())
      .def(
          "stats",
          [](const Pool& self) {
            const PoolStats it = self.stats();
            return std::tuple(it.allocated_bytes, it.reserved_bytes, it.retired_bytes,
                              it.peak_allocated_bytes, it.peak_reserved_bytes, it.segment_count);
          },
          WithoutGil())
      .def("trim", &Pool::trim, WithoutGil());

  module.def(
      "new_pool",
      [](std::optional<std::string_view> device, std::optional<std::uint64_t> max_bytes) {
        return Pool(to_device(device), {max_bytes});
      },
      "device"_a.none(), "max_bytes"_a.none(), WithoutGil());
  module.def(
      "default_pool", [](std::string_view device) { return default_pool(parse_device(device)); },
      "device"_a, WithoutGil());
  module.def("allocator_functions", [] {
    return std::pair(reinterpret_cast<std::uintptr_t>(&allocate_for_framework),
                     reinterpret_cast<std::uintptr_t>(&free_for_framework));
  });
}

}  // namespace tensorshm::python
