// The store, its entries and their followers.

#include "c/arguments.hpp"
#include "c/call.hpp"
#include "c/handles.hpp"

namespace tensorshm::c {
namespace {

PutOptions to_put_options(const tshm_put_options* options) {
  const tshm_put_options given = read_options(
      options, TSHM_WRITABLE | TSHM_TRANSIENT | TSHM_EVICTABLE | TSHM_KEEP_VIEWS | TSHM_IF_VERSION);
  const auto has = [&](std::uint64_t flag) { return (given.flags & flag) != 0; };
  if (given.if_version != 0 && !has(TSHM_IF_VERSION)) {
    fail<InvalidArgument>("`if_version` needs the flag TSHM_IF_VERSION");
  }
  return {.device = to_optional_device(given.device),
          .metadata = to_pairs(given.metadata, given.metadata_count),
          .writable = has(TSHM_WRITABLE),
          .transient = has(TSHM_TRANSIENT),
          .if_version = has(TSHM_IF_VERSION) ? std::optional(given.if_version) : std::nullopt,
          .keep_views = has(TSHM_KEEP_VIEWS),
          .evictable = has(TSHM_EVICTABLE)};
}

template <class Ask>
auto ask_entry_or_follower(const void* handle, const Ask& ask) {
  const std::shared_ptr<Object> object = find_handle(handle);
  if (const auto* entry = std::get_if<Entry>(&object->value)) return ask(*entry);
  if (const auto* follower = std::get_if<Follower>(&object->value)) return ask(*follower);
  fail_for_kind(*object);
}

}  // namespace
}  // namespace tensorshm::c

using namespace tensorshm;
using namespace tensorshm::c;

tshm_status tshm_connect(const tshm_connect_options* options, tshm_store** store) {
  return call(__func__, [&] {
    auto& result = cleared(store, "store");
    const tshm_connect_options given = read_options(options, TSHM_NO_AUTOSTART);
    result = add_handle(Store::connect({.directory = given.directory ? given.directory : "",
                                        .autostart = (given.flags & TSHM_NO_AUTOSTART) == 0}));
  });
}

tshm_status tshm_put(tshm_store* store, void* stream, const char* name,
                     const tshm_named_tensor* tensors, size_t count,
                     const tshm_put_options* options, uint64_t* version) {
  return call(__func__, [&] {
    give(version, find<Store>(store)->put({stream}, non_null(name, "name"),
                                          to_named_views(tensors, count), to_put_options(options)));
  });
}

tshm_status tshm_create(tshm_store* store, const char* name, const tshm_named_tensor* specs,
                        size_t count, const tshm_put_options* options, tshm_draft** draft) {
  return call(__func__, [&] {
    auto& result = cleared(draft, "draft");
    const NamedSpecs named = to_named_specs(specs, count);
    PutOptions converted = to_put_options(options);
    const std::optional<Device> wanted = device_of_specs(specs, count);
    if (!converted.device) converted.device = wanted;
    Draft made = find<Store>(store)->create(non_null(name, "name"), named, converted);
    check_placement(made, wanted, "the options");
    result = add_handle(std::move(made));
  });
}

tshm_status tshm_commit_draft(tshm_draft* draft, void* stream, uint64_t* version) {
  return call(__func__, [&] { give(version, find<Draft>(draft)->commit({stream})); });
}

tshm_status tshm_get(tshm_store* store, const char* name, double timeout,
                     const tshm_get_options* options, tshm_entry** entry) {
  return call(__func__, [&] {
    auto& result = cleared(entry, "entry");
    const bool writes = read_options(options, TSHM_WRITABLE).flags != 0;
    result = add_handle(find<Store>(store)->get(
        non_null(name, "name"),
        {.timeout = to_timeout(timeout), .access = writes ? Access::write : Access::read}));
  });
}

tshm_status tshm_remove(tshm_store* store, const char* name) {
  return call(__func__, [&] { find<Store>(store)->remove(non_null(name, "name")); });
}

tshm_status tshm_list(tshm_store* store, const char* prefix,
                      void (*visit)(const char* name, void* context), void* context) {
  return call(__func__, [&] {
    non_null(visit, "visit");
    for (const EntryInfo& it : find<Store>(store)->list(non_null(prefix, "prefix"))) {
      visit(it.name.c_str(), context);
    }
  });
}

tshm_status tshm_version(const void* handle, uint64_t* version) {
  return call(__func__, [&] {
    auto& result = cleared(version, "version");
    result = ask_entry_or_follower(handle, [](const auto& it) { return it.version(); });
  });
}

tshm_status tshm_is_stale(const void* handle, bool* is_stale) {
  return call(__func__, [&] {
    auto& result = cleared(is_stale, "is_stale");
    result = ask_entry_or_follower(handle, [](const auto& it) { return it.stale(); });
  });
}

tshm_status tshm_follow(tshm_store* store, const char* name, double timeout,
                        tshm_follower** follower) {
  return call(__func__, [&] {
    auto& result = cleared(follower, "follower");
    result = add_handle(
        Follower(*find<Store>(store), non_null(name, "name"), {.timeout = to_timeout(timeout)}));
  });
}

tshm_status tshm_refresh(tshm_follower* follower, double timeout, bool* has_changed) {
  return call(__func__, [&] {
    give(has_changed, find<Follower>(follower)->refresh(to_timeout(timeout)));
    find_handle(follower);  // If it was closed meanwhile, its tensors have gone with this call.
  });
}

tshm_status tshm_sleep(tshm_follower* follower) {
  return call(__func__, [&] { find<Follower>(follower)->sleep(); });
}
