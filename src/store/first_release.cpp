// The functions that programs built with the first release's structs call, under the names that
// the compiler gave them then. A member function's first argument is its object.

#include "tensorshm/checkpoint.hpp"

namespace tensorshm::first_release {

struct Options {
  std::optional<Device> device;
  Metadata metadata;
  bool writable;
  bool transient;
  std::optional<std::uint64_t> if_version;

  PutOptions today() const { return {device, metadata, writable, transient, if_version}; }
};

struct GetOrCreateOptions {
  std::optional<Device> device;
  Metadata metadata;
  bool replace;
  Seconds timeout;
  Access access;
  bool transient;
};

struct EntryInfo {
  std::string name;
  std::uint64_t version;
  std::uint64_t nbytes;
  std::uint64_t tensor_count;
  std::vector<std::string> devices;
  Metadata metadata;
  std::vector<Holder> holders;
};

TENSORSHM_API std::vector<EntryInfo> list(const Store& store, std::string_view prefix) asm(
    "_ZNK9tensorshm5Store4listESt17basic_string_viewIcSt11char_traitsIcEE");
TENSORSHM_API void move(const Store& store, std::string_view name, Device device) asm(
    "_ZNK9tensorshm5Store4moveESt17basic_string_viewIcSt11char_traitsIcEENS_6DeviceE");
TENSORSHM_API std::uint64_t
put(const Store& store, StreamRef stream, std::string_view name, const NamedViews& tensors, const Options& options) asm(
    "_ZNK9tensorshm5Store3putENS_9StreamRefESt17basic_string_viewIcSt11char_traitsIcEERKSt6"
    "vectorISt4pairINSt7__cxx1112basic_stringIcS4_SaIcEEENS_10TensorViewEESaISD_EERKNS_10"
    "PutOptionsE");
TENSORSHM_API std::uint64_t
share(const Store& store, StreamRef stream, std::string_view name, const NamedTensors& tensors, const Options& options) asm(
    "_ZNK9tensorshm5Store5shareENS_9StreamRefESt17basic_string_viewIcSt11char_traitsIcEERKSt6"
    "vectorISt4pairINSt7__cxx1112basic_stringIcS4_SaIcEEENS_6TensorEESaISD_EERKNS_10"
    "PutOptionsE");
TENSORSHM_API Draft
create(const Store& store, std::string_view name, const NamedSpecs& specs, const Options& options) asm(
    "_ZNK9tensorshm5Store6createESt17basic_string_viewIcSt11char_traitsIcEERKSt6vectorISt4pair"
    "INSt7__cxx1112basic_stringIcS3_SaIcEEENS_10TensorSpecEESaISC_EERKNS_10PutOptionsE");
TENSORSHM_API Entry
get_or_create(const Store& store, std::string_view name, const std::function<void(const Options&)>& make, const GetOrCreateOptions& options) asm(
    "_ZNK9tensorshm5Store13get_or_createESt17basic_string_viewIcSt11char_traitsIcEERKSt8"
    "functionIFvRKNS_10PutOptionsEEERKNS_18GetOrCreateOptionsE");
TENSORSHM_API std::uint64_t
load(const Store& store, std::string_view name, const std::filesystem::path& path, const Options& options, const Progress& progress) asm(
    "_ZN9tensorshm4loadERKNS_5StoreESt17basic_string_viewIcSt11char_traitsIcEERKNSt10filesystem"
    "7__cxx114pathERKNS_10PutOptionsERKSt8functionIFvmmEE");

std::uint64_t put(const Store& store, StreamRef stream, std::string_view name,
                  const NamedViews& tensors, const Options& options) {
  return store.put(stream, name, tensors, options.today());
}

std::uint64_t share(const Store& store, StreamRef stream, std::string_view name,
                    const NamedTensors& tensors, const Options& options) {
  return store.share(stream, name, tensors, options.today());
}

Draft create(const Store& store, std::string_view name, const NamedSpecs& specs,
             const Options& options) {
  return store.create(name, specs, options.today());
}

Entry get_or_create(const Store& store, std::string_view name,
                    const std::function<void(const Options&)>& make,
                    const GetOrCreateOptions& options) {
  const auto call_make = [&make](const PutOptions& it) {
    make({it.device, it.metadata, it.writable, it.transient, it.if_version});
  };
  return store.get_or_create(name, call_make,
                             {options.device, options.metadata, options.replace, options.timeout,
                              options.access, options.transient});
}

std::vector<EntryInfo> list(const Store& store, std::string_view prefix) {
  std::vector<EntryInfo> entries;
  for (const auto& it : store.list(prefix)) {
    entries.push_back(
        {it.name, it.version, it.nbytes, it.tensor_count, it.devices, it.metadata, it.holders});
  }
  return entries;
}

void move(const Store& store, std::string_view name, Device device) { store.move(name, device); }

std::uint64_t load(const Store& store, std::string_view name, const std::filesystem::path& path,
                   const Options& options, const Progress& progress) {
  return tensorshm::load(store, name, path, options.today(), progress);
}

}  // namespace tensorshm::first_release
