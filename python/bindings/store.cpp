#include "backend/devices.hpp"
#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "store/draft.hpp"
#include "store/entry.hpp"
#include "tensorshm/checkpoint.hpp"
#include "tensorshm/follower.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;
using Version = std::optional<std::uint64_t>;

template <class Work>
auto with_key(nb::handle key, const Work& work) {
  try {
    return work();
  } catch (const InvalidArgument& error) {
    fail<InvalidArgument>("tensor {}: {}", nb::repr(key).c_str(), error.what());
  }
}

std::uint64_t put(const Store& store, nb::handle name, const nb::list& keys,
                  const nb::list& sources, const PutOptions& options, std::uintptr_t stream,
                  std::vector<std::uintptr_t> storages, const std::vector<std::string>& devices,
                  std::string mark) {
  const std::string_view checked = to_name(name);
  const NamedViews views = to_views(keys, sources);
  PutDetails details{std::move(storages), {}, std::move(mark)};
  for (const std::string& device : devices) details.devices.push_back(parse_device(device));
  const Unlocked unlocked;
  return put_with(store, to_stream(stream), checked, views, options, details);
}

std::uint64_t put_batch(const Store& store, nb::handle name, const Batch& batch,
                        const PutOptions& options, std::uintptr_t stream) {
  const std::string_view checked = to_name(name);
  const Unlocked unlocked;
  return store.put(to_stream(stream), checked, batch.views, options);
}

std::uint64_t share(const Store& store, nb::handle name, const nb::list& keys,
                    const nb::list& sources, const PutOptions& options, std::uintptr_t stream) {
  const std::string_view checked = to_name(name);
  NamedTensors tensors;
  tensors.reserve(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const nb::object source = sources[i];
    const std::string_view key = text(keys[i], "a key");
    tensors.emplace_back(key, with_key(keys[i], [&] {
                           return adopt(nb::cast<const Source&>(source).view, keep_alive(source));
                         }));
  }
  const Unlocked unlocked;
  return store.share(to_stream(stream), checked, tensors, options);
}

Draft create(const Store& store, nb::handle name, const std::vector<SpecFields>& fields,
             const PutOptions& options) {
  const std::string_view checked = to_name(name);
  const NamedSpecs specs = to_specs(fields);
  const Unlocked unlocked;
  return store.create(checked, specs, options);
}

Entry get(const Store& store, nb::handle name, double timeout, bool writable, bool may_write) {
  const std::string_view checked = to_name(name);
  const Unlocked unlocked;
  return store.get(checked, {Seconds(timeout), to_access(writable, may_write)});
}

nb::tuple get_marked(const Store& store, nb::handle name) {
  const std::string_view checked = to_name(name);
  auto [entry, provenance] =
      without_gil([&] { return get_with_provenance(store, checked, Access::copy_on_write); });
  return nb::make_tuple(std::move(entry), nb::bytes(provenance.mark.data(), provenance.mark.size()),
                        provenance.is_this_users);
}

Claim claim(const Store& store, nb::handle name, double timeout) {
  const std::string_view checked = to_name(name);
  const Unlocked unlocked;
  return store.claim(checked, Seconds(timeout));
}

// Whatever its framework, attach_module may hand it to PyTorch, and its addresses cannot change.
Follower follow(const Store& store, nb::handle name, double timeout) {
  const std::string_view checked = to_name(name);
  const Unlocked unlocked;
  return {store, checked, {.timeout = Seconds(timeout), .copy_on_write = true}};
}

void move(const Store& store, nb::handle name, std::string_view device, bool keep) {
  const std::string_view checked = to_name(name);
  const Unlocked unlocked;
  store.move(checked, parse_device(device), {keep});
}

Entry get_or_create(const Store& store, nb::handle name, const nb::callable& make,
                    const PutOptions& wanted, bool replace, double timeout, bool may_write) {
  const std::string_view checked = to_name(name);
  const auto call_make = [&make](const PutOptions& options) {
    const Locked locked;
    try {
      call_python(make, nb::cast(options, nb::rv_policy::copy));
    } catch (nb::python_error& error) {
      // The store retries after a Conflict that a concurrent publisher caused.
      if (!error.matches(nb::module_::import_("tensorshm._errors").attr("Conflict"))) throw;
      throw Conflict(nb::str(error.value()).c_str());
    }
  };
  const Unlocked unlocked;
  return store.get_or_create(checked, call_make,
                             {wanted.device, wanted.metadata, replace, Seconds(timeout),
                              to_access(false, may_write), wanted.transient, wanted.evictable});
}

nb::tuple to_row(const EntryInfo& entry) {
  nb::list holders;
  for (const Holder& holder : entry.holders)
    holders.append(nb::make_tuple(holder.pid, holder.command));
  return nb::make_tuple(entry.name, entry.version, entry.nbytes, entry.tensor_count, entry.devices,
                        from_metadata(entry.metadata), holders, entry.evictable,
                        Seconds(entry.last_used.time_since_epoch()).count(), entry.spares,
                        entry.evicted_from);
}

nb::list list(const Store& store, nb::handle prefix) {
  const std::string_view start = text(prefix, "a prefix");
  nb::list rows;
  for (const EntryInfo& entry : without_gil([&] { return store.list(start); }))
    rows.append(to_row(entry));
  return rows;
}

nb::tuple info(const Store& store, nb::handle name) {
  const std::string_view checked = to_name(name);
  return to_row(without_gil([&] { return store.info(checked); }));
}

nb::dict usage(const Store& store) {
  nb::dict rows;
  for (const auto& [device, it] : without_gil([&] { return store.usage(); }))
    rows[device.c_str()] = nb::make_tuple(it.used_bytes, it.evictable_bytes, it.limit_bytes);
  return rows;
}

bool make_room(const Store& store, std::string_view device, std::uint64_t nbytes) {
  const Unlocked unlocked;
  return store.make_room(parse_device(device), nbytes);
}

void bind_put_options(nb::module_& module) {
  nb::class_<PutOptions>(module, "PutOptions")
      .def(
          "__init__",
          [](PutOptions* self, std::optional<std::string_view> device, const nb::dict& metadata,
             bool writable, bool transient, Version if_version, bool keep_views, bool evictable) {
            new (self) PutOptions{to_device(device), to_metadata(metadata),
                                  writable,          transient,
                                  if_version,        keep_views,
                                  evictable};
          },
          "device"_a.none(), "metadata"_a, "writable"_a, "transient"_a, "if_version"_a.none(),
          "keep_views"_a, "evictable"_a)
      .def("with_tree",
           [](PutOptions options, std::string structure) {
             options.metadata[std::string(tree_key)] = std::move(structure);
             return options;
           })
      // As `load` completes them.
      .def("for_file", [](PutOptions options, const nb::dict& metadata) {
        options.metadata.merge(to_metadata(metadata));
        options.device = backend_or_default(options.device).device();
        return options;
      });
}

}  // namespace

NamedViews to_views(const nb::list& keys, const nb::list& sources) {
  NamedViews views;
  views.reserve(keys.size());
  for (std::size_t i = 0; i < keys.size(); ++i) {
    views.emplace_back(text(keys[i], "a key"), nb::cast<const Source&>(sources[i]).view);
  }
  return views;
}

NamedSpecs to_specs(const std::vector<SpecFields>& fields) {
  NamedSpecs specs;
  for (const auto& [key, shape, dtype, strides] : fields) {
    const std::string_view key_text = text(key, "a key");
    specs.emplace_back(
        key_text,
        TensorSpec{shape, with_key(key, [&dtype = dtype] { return parse_dtype(dtype); }), strides});
  }
  return specs;
}

void bind_store(nb::module_& module) {
  module.attr("MAX_TENSORS") = max_tensors;
  module.attr("MAX_METADATA_BYTES") = max_metadata_bytes;
  module.attr("TREE_KEY") = tree_key;
  nb::class_<Claim>(module, "Claim").def("release", &Claim::release);
  bind_put_options(module);

  const auto name = "name"_a.none();
  nb::class_<Store>(module, "Store")
      .def("__init__",
           [](Store* self, const nb::bytes& directory, bool autostart) {
             const ConnectOptions options{to_path(directory), autostart};
             const Unlocked unlocked;
             new (self) Store(Store::connect(options));
           })
      .def("directory", [](const Store& self) { return from_path(self.directory()); })
      .def("close", &Store::close)
      .def("put", put, name, "keys"_a, "sources"_a, "options"_a, "stream"_a,
           "storages"_a = nb::tuple(), "devices"_a = nb::tuple(), "mark"_a = "")
      .def("put_batch", put_batch, name, "batch"_a, "options"_a, "stream"_a)
      .def("claim", claim, name, "timeout"_a)
      .def("get_with_provenance", get_marked, name)
      .def("share", share, name, "keys"_a, "sources"_a, "options"_a, "stream"_a)
      .def("create", create, name, "specs"_a, "options"_a)
      .def("get", get, name, "timeout"_a, "writable"_a, "may_write"_a)
      .def("get_or_create", get_or_create, name, "make"_a, "wanted"_a, "replace"_a, "timeout"_a,
           "may_write"_a)
      .def("follow", follow, name, "timeout"_a)
      .def("move", move, name, "device"_a, "keep"_a)
      .def("make_room", make_room, "device"_a, "nbytes"_a)
      .def("info", info, name)
      .def("usage", usage)
      .def("list", list, "prefix"_a.none())
      .def("contains",
           [](const Store& self, nb::handle name) {
             const std::string_view checked = to_name(name);
             const Unlocked unlocked;
             return self.contains(checked);
           })
      .def(
          "remove",
          [](const Store& self, nb::handle name, Version if_version, double wait) {
            const std::string_view checked = to_name(name);
            const Unlocked unlocked;
            self.remove(checked, {if_version, Seconds(wait)});
          },
          name, "if_version"_a.none(), "wait"_a)
      .def(
          "load",
          [](const Store& self, nb::handle name, const nb::bytes& path, const PutOptions& options) {
            const std::string_view checked = to_name(name);
            const std::filesystem::path from = to_path(path);
            const Unlocked unlocked;
            return load(self, checked, from, options);
          },
          name, "path"_a, "options"_a)
      .def(
          "save",
          [](const Store& self, nb::handle name, const nb::bytes& path) {
            const std::string_view checked = to_name(name);
            const std::filesystem::path to = to_path(path);
            const Unlocked unlocked;
            save(self, checked, to);
          },
          name, "path"_a);
}

}  // namespace tensorshm::python
