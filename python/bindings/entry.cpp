#include "store/entry.hpp"

#include "bindings.hpp"
#include "store/follower.hpp"

namespace tensorshm::python {
namespace {

template <class Make>
nb::list for_each_position(const TensorMap& map, const Make& make) {
  nb::list items;
  for (std::size_t position = 0; position < map.size(); ++position) items.append(make(position));
  return items;
}

void bind_follower(nb::module_& module) {
  nb::class_<Follower, TensorMap>(module, "Follower")
      .def(
          "refresh",
          [](const Follower& self, double timeout) { return self.refresh(Seconds(timeout)); },
          WithoutGil())
      .def("switch",
           [](const Follower& self, nb::handle name, double timeout) {
             const std::string_view checked = to_name(name);
             const Unlocked unlocked;
             self.switch_to(checked, Seconds(timeout));
           })
      .def(
          "edit",
          [](const Follower& self, nb::handle name, bool copy, bool evictable,
             std::optional<std::uintptr_t> stream) {
            const std::string_view checked = to_name(name);
            EditOptions options{copy, evictable};
            if (stream) options.stream = to_stream(*stream);
            const Unlocked unlocked;
            self.edit(checked, options);
          },
          nb::arg("name").none(), nb::arg("copy"), nb::arg("evictable"), nb::arg("stream").none())
      .def("commit",
           [](const Follower& self, const nb::dict& pairs) {
             const Metadata metadata = to_metadata(pairs);
             const Unlocked unlocked;
             self.commit(metadata);
           })
      .def("discard", &Follower::discard, WithoutGil())
      .def("end_waits", &end_waits)
      .def("sleep", &Follower::sleep, WithoutGil())
      .def("asleep", &Follower::asleep, WithoutGil())
      .def("name", &Follower::name)
      .def("version", &Follower::version, WithoutGil())
      .def("metadata",
           [](const Follower& self) {
             return from_metadata(without_gil([&] { return self.metadata(); }));
           })
      .def("stale", &Follower::stale, WithoutGil());
}

}  // namespace

Tensor tensor_at(const TensorMap& map, nb::handle key) {
  if (!nb::isinstance<nb::str>(key)) {
    throw NotFound(std::string("there is no tensor ") + nb::repr(key).c_str() + "; keys are str");
  }
  return map[text(key, "a key")];
}

// Capsules are offered beside tensors because they save an object for each tensor on the way to
// PyTorch, and opening thousands of tensors is little else.
void bind_entry(nb::module_& module) {
  nb::class_<TensorMap>(module, "TensorMap")
      .def("__len__", &TensorMap::size)
      .def("has", [](const TensorMap& self,
                     nb::handle key) { return self.find(text(key, "a key")).has_value(); })
      .def("keys",
           [](const TensorMap& self) {
             return for_each_position(self, [&](std::size_t i) { return self.key(i); });
           })
      .def("tensor", tensor_at, nb::arg("key").none())
      .def("tensors",
           [](const TensorMap& self) {
             return for_each_position(self, [&](std::size_t i) { return self.tensor(i); });
           })
      .def(
          "capsule",
          [](const TensorMap& self, nb::handle key) {
            return to_capsule(tensor_at(self, key), false);
          },
          nb::arg("key").none())
      .def("capsules",
           [](const TensorMap& self) {
             return for_each_position(
                 self, [&](std::size_t i) { return to_capsule(self.tensor(i), false); });
           })
      .def("gpu_of_first_tensor",
           [](const TensorMap& self) -> std::optional<int> {
             const Device device = self.size() != 0 ? self.tensor(0).device() : Device::cpu();
             return device.is_gpu() ? std::optional(device.index) : std::nullopt;
           })
      .def("record_stream",
           [](const TensorMap& self, std::uintptr_t stream) {
             self.tensor(0).record_stream(to_stream(stream));
           })
      .def("metadata", [](const TensorMap& self) { return from_metadata(self.metadata()); })
      .def("nbytes", &TensorMap::nbytes);

  nb::class_<Entry, TensorMap>(module, "Entry")
      .def("name", &Entry::name)
      .def("version", &Entry::version)
      .def("identity",
           [](const Entry& self) {
             const Id& id = detail::Origin::of(self).current.id;
             return nb::bytes(id.data(), id.size());
           })
      .def("stale", &Entry::stale, WithoutGil());

  bind_follower(module);

  nb::class_<Draft, TensorMap>(module, "Draft")
      .def(
          "commit",
          [](Draft& self, std::optional<std::uintptr_t> stream) {
            return stream ? self.commit(to_stream(*stream)) : self.commit();
          },
          nb::arg("stream").none(), WithoutGil());
}

}  // namespace tensorshm::python
