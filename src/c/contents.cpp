// The tensors and the metadata of every kind of handle that has them.

#include "c/arguments.hpp"
#include "c/call.hpp"
#include "c/handles.hpp"
#include "core/text.hpp"
#include "tensorshm/dlpack.hpp"

namespace tensorshm::c {
namespace {

const TensorMap& tensors_of(const Object& object) {
  return std::visit(
      [&]<class T>(const T& value) -> const TensorMap& {
        if constexpr (std::is_base_of_v<TensorMap, T>) return value;
        fail_for_kind(object);
      },
      object.value);
}

/// Other languages can store what a C string would cut short.
const char* whole_c_string(const std::string& text) {
  if (text.find('\0') != std::string::npos) {
    fail<Unsupported>("{} has a NUL in it, so C cannot read it", quote(text));
  }
  return text.c_str();
}

}  // namespace
}  // namespace tensorshm::c

using namespace tensorshm;
using namespace tensorshm::c;

tshm_status tshm_count(const void* handle, size_t* count) {
  return call(__func__, [&] {
    auto& result = cleared(count, "count");
    result = tensors_of(*find_handle(handle)).size();
  });
}

tshm_status tshm_tensor(const void* handle, const char* key, DLTensor* tensor) {
  return call(__func__, [&] {
    auto& result = cleared(tensor, "tensor");
    result = detail::describe(tensors_of(*find_handle(handle))[non_null(key, "key")]);
  });
}

tshm_status tshm_tensor_at(const void* handle, size_t position, tshm_named_tensor* tensor) {
  return call(__func__, [&] {
    auto& result = cleared(tensor, "tensor");
    const std::shared_ptr<Object> object = find_handle(handle);
    const TensorMap& tensors = tensors_of(*object);
    const DLTensor described = detail::describe(tensors.tensor(position));
    std::call_once(object->has_keys, [&] {
      std::vector<std::string> keys(tensors.size());
      for (std::size_t at = 0; at < keys.size(); ++at) keys[at] = tensors.key(at);
      object->keys = std::move(keys);
    });
    result = {whole_c_string(object->keys[position]), described};
  });
}

tshm_status tshm_export(const void* handle, const char* key, DLManagedTensorVersioned** tensor) {
  return call(__func__, [&] {
    auto& result = cleared(tensor, "tensor");
    result = to_dlpack(tensors_of(*find_handle(handle))[non_null(key, "key")]);
  });
}

tshm_status tshm_metadata(const void* handle, const char* key, const char** value) {
  return call(__func__, [&] {
    auto& result = cleared(value, "value");
    const std::shared_ptr<Object> object = find_handle(handle);
    const Metadata& metadata = tensors_of(*object).metadata();
    const auto found = metadata.find(non_null(key, "key"));
    if (found == metadata.end()) fail<NotFound>("the metadata has no key {}", quote(key));
    result = whole_c_string(found->second);
  });
}

tshm_status tshm_record_stream(const void* handle, void* stream) {
  return call(__func__, [&] {
    const std::shared_ptr<Object> object = find_handle(handle);
    const TensorMap& tensors = tensors_of(*object);
    for (std::size_t at = 0; at < tensors.size(); ++at) tensors.tensor(at).record_stream({stream});
  });
}
