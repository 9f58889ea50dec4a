#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <variant>
#include <vector>

#include "tensorshm/channel.hpp"
#include "tensorshm/follower.hpp"

// A handle is a number that is never used twice, and not an address. So a call can tell a closed
// one from an open one, and an object outlives a close by another thread until its calls return.

namespace tensorshm::c {

struct Object {
  using Value = std::variant<Store, Entry, Draft, Follower, Sender, Reservation, Receiver, Message>;

  explicit Object(Value given) : value(std::move(given)) {}

  /// "a store", "an entry".
  const char* kind() const;

  Value value;
  /// Copies of the keys that end with a NUL, made on first use.
  std::once_flag has_keys;
  std::vector<std::string> keys;
};

/// It converts to the handle type that it is assigned to.
struct NewHandle {
  template <class Opaque>
  operator Opaque*() const {
    return reinterpret_cast<Opaque*>(number);
  }
  std::uintptr_t number;
};

NewHandle add_handle(Object::Value value);

/// These throw InvalidArgument for null or what never was a handle, and Closed for a closed one.
std::shared_ptr<Object> find_handle(const void* handle);
std::shared_ptr<Object> remove_handle(const void* handle);

[[noreturn]] void fail_for_kind(const Object& object);

template <class T>
std::shared_ptr<T> find(const void* handle) {
  std::shared_ptr<Object> object = find_handle(handle);
  T* value = std::get_if<T>(&object->value);
  if (value == nullptr) fail_for_kind(*object);
  return {std::move(object), value};
}

}  // namespace tensorshm::c
