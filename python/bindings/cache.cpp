#include "tensorshm/cache.hpp"

#include <algorithm>

#include "bindings.hpp"
#include "cache/core.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;

/// Of a list or a tuple. Valid while that stays as it is.
std::vector<std::string_view> to_cache_keys(nb::handle keys) {
  const auto item = PyList_Check(keys.ptr()) ? PyList_GetItem : PyTuple_GetItem;
  std::vector<std::string_view> views(nb::len(keys));
  for (std::size_t at = 0; at < views.size(); ++at) {
    PyObject* key = item(keys.ptr(), static_cast<Py_ssize_t>(at));
    if (key == nullptr) throw nb::python_error();
    char* bytes = nullptr;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(key, &bytes, &size) != 0) {
      PyErr_Clear();
      fail<InvalidArgument>("key {} must be bytes, not {}", at, nb::inst_name(key).c_str());
    }
    views[at] = {bytes, static_cast<std::size_t>(size)};
  }
  return views;
}

std::int64_t to_index(PyObject* index) {
  if (!PyLong_CheckExact(index) && (PyBool_Check(index) || PyIndex_Check(index) == 0))
    fail<InvalidArgument>("an index must be an int, not {}", nb::inst_name(index).c_str());
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(index, &overflow);
  if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow != 0) fail<InvalidArgument>("an index of more than 63 bits is out of range");
  return number;
}

CacheTransfer start_transfer(const Cache& self, bool is_put, std::uintptr_t stream,
                             const nb::tuple& keys, const nb::list& sources,
                             const nb::tuple& indices, bool keeps) {
  const std::vector<std::string_view> key_views = to_cache_keys(keys);
  Dims numbers;
  numbers.reserve(indices.size());
  for (const nb::handle index : indices) numbers.push_back(to_index(index.ptr()));
  std::vector<TensorView> tensors;
  tensors.reserve(sources.size());
  for (const nb::handle source : sources) tensors.push_back(nb::cast<const Source&>(source).view);
  const std::shared_ptr<void> owner = keeps ? keep_alive(sources) : nullptr;
  const Unlocked unlocked;
  return detail::CacheCore::of(self).start(is_put ? cache::Direction::put : cache::Direction::get,
                                           to_stream(stream), key_views, tensors, numbers, owner);
}

}  // namespace

void bind_cache(nb::module_& module) {
  module.def("parse_size",
             [](nb::handle size) { return parse_size(std::string(text(size, "a size"))); });
  nb::class_<CacheTransfer>(module, "CacheTransfer")
      .def_prop_ro("count", &CacheTransfer::count)
      .def("ready", &CacheTransfer::ready, WithoutGil())
      .def(
          "wait", [](const CacheTransfer& self, double timeout) { self.wait(Seconds(timeout)); },
          WithoutGil());
  nb::class_<Cache>(module, "Cache")
      .def(
          "__init__",
          [](Cache* self, const Store& store, nb::handle name, std::uint64_t block_bytes,
             std::optional<std::uint64_t> capacity, std::string_view device) {
            const std::string_view checked = to_name(name);
            const Unlocked unlocked;
            new (self) Cache(store, checked, {block_bytes, capacity, parse_device(device)});
          },
          "store"_a, "name"_a.none(), "block_bytes"_a, "capacity"_a.none(), "device"_a)
      .def("device", [](const Cache& self) { return to_string(self.device()); })
      // It keeps the GIL, which would take longer to get back than the lookup does.
      .def("match",
           [](const Cache& self, nb::handle keys) { return self.match(to_cache_keys(keys)); })
      .def("start", start_transfer)
      .def(
          "stats",
          [](const Cache& self) {
            const CacheStats it = self.stats();
            return std::tuple(it.blocks, it.capacity_blocks, it.hits, it.misses, it.evictions);
          },
          WithoutGil())
      .def("clear", &Cache::clear, WithoutGil())
      .def("close", &Cache::close, WithoutGil());
}

}  // namespace tensorshm::python
