#include "memory/batch_buffer.hpp"

#include <nanobind/stl/shared_ptr.h>

#include "bindings.hpp"

namespace tensorshm::python {

void bind_batch_buffer(nb::module_& module) {
  nb::class_<BatchBuffer>(module, "BatchBuffer")
      .def_static("create", &BatchBuffer::create, WithoutGil())
      .def_static("open", &BatchBuffer::open)
      .def_static("count_held", &BatchBuffer::count_held)
      .def_prop_ro("capacity_bytes", &BatchBuffer::capacity_bytes)
      .def("fileno", [](const BatchBuffer& self) { return self.memfd().get(); })
      .def("is_free", &BatchBuffer::is_free)
      .def("write", &BatchBuffer::write)
      .def("mark_sent", &BatchBuffer::mark_sent)
      .def("close_memfd", &BatchBuffer::close_memfd)
      .def("read", &BatchBuffer::read)
      .def("end_copies", &BatchBuffer::end_copies)
      .def(
          "pin", [](BatchBuffer& self, std::string_view gpu) { self.pin(parse_device(gpu)); },
          WithoutGil());
}

}  // namespace tensorshm::python
