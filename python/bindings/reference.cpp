// What passing tensors to other processes by reference needs.

#include "store/reference.hpp"

#include <cstring>

#include "bindings.hpp"

namespace tensorshm::python {
namespace {

nb::object reference_to(std::uintptr_t address, std::size_t nbytes) {
  const std::optional<Reference> found = without_gil(
      [&] { return find_reference({reinterpret_cast<const std::byte*>(address), nbytes}); });
  if (!found) return nb::none();
  return nb::make_tuple(from_path(found->directory), found->name,
                        nb::bytes(found->id.data(), found->id.size()), found->writable,
                        found->region, found->offset, found->may_differ);
}

Id to_id(const nb::bytes& bytes) {
  Id id{};
  std::memcpy(id.data(), bytes.data(), std::min(id.size(), bytes.size()));
  return id;
}

}  // namespace

void bind_reference(nb::module_& module) {
  module.def("is_in_a_mapping", [](std::uintptr_t address) {
    return is_in_a_mapping(reinterpret_cast<const void*>(address));
  });
  module.def("find_reference", reference_to);
  module.def("open_held", [](const Store& store, std::string_view name, const nb::bytes& identity,
                             bool writable, bool may_write) {
    const Id id = to_id(identity);
    const Unlocked unlocked;
    return open_held(store, name, id, to_access(writable, may_write));
  });
  module.def("copy_descriptors",
             [](const Store& store, std::string_view name, const nb::bytes& identity) {
               const Id id = to_id(identity);
               return without_gil([&] { return copy_descriptors(store, name, id); });
             });
  module.def("open_descriptors",
             [](const nb::bytes& encoded, std::string_view name, const nb::bytes& identity,
                bool writable, const std::vector<int>& fds) {
               const std::filesystem::path directory = to_path(encoded);
               const Id id = to_id(identity);
               const Unlocked unlocked;
               return open_descriptors(directory, name, id, fds, to_access(writable, true));
             });
  module.def("bytes_at", bytes_at);
}

}  // namespace tensorshm::python
