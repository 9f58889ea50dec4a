#include "tensorshm/cache.hpp"

#include "bindings.hpp"
#include "cache/core.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;

/// Valid while `keys`, a list or a tuple, stays as it is.
std::vector<std::string_view> to_cache_keys(nb::handle keys) {
  const std::span items(PySequence_Fast_ITEMS(keys.ptr()), PySequence_Fast_GET_SIZE(keys.ptr()));
  for (const PyObject* key : items) os::prefetch_to_read(key);
  std::vector<std::string_view> views;
  views.reserve(items.size());
  for (PyObject* key : items) {
    if (!PyBytes_Check(key)) {
      fail<InvalidArgument>("key {} must be bytes, not {}", views.size(),
                            nb::inst_name(key).c_str());
    }
    views.emplace_back(PyBytes_AS_STRING(key), PyBytes_GET_SIZE(key));
  }
  return views;
}

Dims to_indices(const nb::list& indices) {
  Dims numbers;
  numbers.reserve(indices.size());
  for (const nb::handle index : indices) {
    if (nb::isinstance<nb::bool_>(index) || PyIndex_Check(index.ptr()) == 0)
      fail<InvalidArgument>("an index must be an int, not {}", nb::inst_name(index).c_str());
    numbers.push_back(PyNumber_AsSsize_t(index.ptr(), nullptr));  // It clips, out of any range.
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  }
  return numbers;
}

CacheTransfer start_transfer(const Cache& self, bool is_put, std::uintptr_t stream,
                             const nb::tuple& keys, const nb::list& sources,
                             const nb::list& indices, bool keeps) {
  const std::vector<std::string_view> key_views = to_cache_keys(keys);
  const Dims numbers = to_indices(indices);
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
           [](const Cache& self, const nb::list& keys) { return self.match(to_cache_keys(keys)); })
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
