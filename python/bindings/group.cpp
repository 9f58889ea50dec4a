#include "tensorshm/group.hpp"

#include "bindings.hpp"
#include "group/core.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;

/// Joining and the last drop may wait, and so let go of the GIL.
class Rank {
 public:
  Rank(const Store& store, nb::handle name, int rank, int size,
       std::optional<std::string_view> device, double timeout) {
    const std::string_view checked = to_name(name);
    const Unlocked unlocked;
    group_.emplace(store, checked, GroupOptions{rank, size, to_device(device), Seconds(timeout)});
  }
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank() {
    const nb::error_scope pending;
    const Unlocked unlocked;
    group_.reset();
  }

  const Group* operator->() const { return &*group_; }
  detail::GroupCore& core() const { return detail::GroupCore::of(*group_); }

 private:
  std::optional<Group> group_;
};

}  // namespace

void bind_group(nb::module_& module) {
  using Stream = std::uintptr_t;
  nb::class_<Rank>(module, "Group")
      .def(nb::init<const Store&, nb::handle, int, int, std::optional<std::string_view>, double>(),
           "store"_a, "name"_a.none(), "rank"_a, "size"_a, "device"_a.none(), "timeout"_a)
      .def("device", [](const Rank& self) { return to_string(self->device()); })
      .def(
          "symmetric",
          [](const Rank& self, Dims shape, std::string_view dtype) {
            return self->symmetric({std::move(shape), parse_dtype(dtype)});
          },
          WithoutGil())
      .def(
          "barrier", [](const Rank& self, Stream stream) { self->barrier(to_stream(stream)); },
          WithoutGil())
      .def(
          "all_reduce",
          [](const Rank& self, Stream stream, const Source& tensor, std::uint8_t op) {
            self->all_reduce(to_stream(stream), tensor.view, static_cast<Reduction>(op));
          },
          WithoutGil())
      .def(
          "all_gather",
          [](const Rank& self, Stream stream, const Source& tensor, const Source& out) {
            self->all_gather(to_stream(stream), tensor.view, out.view);
          },
          WithoutGil())
      .def(
          "broadcast",
          [](const Rank& self, Stream stream, const Source& tensor, int root) {
            self->broadcast(to_stream(stream), tensor.view, root);
          },
          WithoutGil())
      .def(
          "check", [](const Rank& self) { self->check(); }, WithoutGil())
      .def("keep",
           [](const Rank& self, Stream stream, nb::handle owner) {
             const std::shared_ptr<void> kept = keep_alive(owner);
             const Unlocked unlocked;
             self.core().keep(to_stream(stream), kept);
           })
      .def(
          "abandon", [](const Rank& self) { self.core().abandon(); }, WithoutGil())
      .def("close", [](const Rank& self) { self->close(); }, WithoutGil());
}

}  // namespace tensorshm::python
