#include "c/handles.hpp"

#include <pthread.h>

#include <array>
#include <unordered_map>
#include <utility>

#include "core/fail.hpp"

namespace tensorshm::c {
namespace {

// No address is this high, so a garbage collector in the caller's language leaves handles alone.
constexpr std::uintptr_t first_handle = std::uintptr_t{1} << 62;
constexpr std::uintptr_t handle_step = alignof(std::max_align_t);

struct HandleTable {
  using Objects = std::unordered_map<std::uintptr_t, std::shared_ptr<Object>>;

  Objects::iterator locate(const void* handle) {
    const auto number = reinterpret_cast<std::uintptr_t>(handle);
    if (const auto found = objects.find(number); found != objects.end()) return found;
    if (handle == nullptr) fail<InvalidArgument>("the handle is null");
    if (number < first_handle || number >= next || number % handle_step != 0) {
      fail<InvalidArgument>("{} is no handle of tensorshm's", handle);
    }
    fail<Closed>("the handle is closed");
  }

  std::mutex mutex;
  Objects objects;
  std::uintptr_t next = first_handle;
};

// It is never destroyed, because handles are closed during exit too.
HandleTable& handle_table() {
  static auto* table = new HandleTable;
  return *table;
}

// A forked child inherits the handles, so it must not inherit a change that is half made.
[[maybe_unused]] const int handle_fork_handlers =
    ::pthread_atfork([] { handle_table().mutex.lock(); }, [] { handle_table().mutex.unlock(); },
                     [] { handle_table().mutex.unlock(); });

}  // namespace

const char* Object::kind() const {
  constexpr std::array kinds{"a store",  "an entry",      "a draft",    "a follower",
                             "a sender", "a reservation", "a receiver", "a message"};
  static_assert(kinds.size() == std::variant_size_v<Value>);
  return kinds[value.index()];
}

NewHandle add_handle(Object::Value value) {
  const auto object = std::make_shared<Object>(std::move(value));
  HandleTable& table = handle_table();
  const std::lock_guard lock(table.mutex);
  table.objects.emplace(table.next, object);
  return {std::exchange(table.next, table.next + handle_step)};
}

std::shared_ptr<Object> find_handle(const void* handle) {
  HandleTable& table = handle_table();
  const std::lock_guard lock(table.mutex);
  return table.locate(handle)->second;
}

std::shared_ptr<Object> remove_handle(const void* handle) {
  HandleTable& table = handle_table();
  const std::lock_guard lock(table.mutex);
  return std::move(table.objects.extract(table.locate(handle)).mapped());
}

void fail_for_kind(const Object& object) {
  fail<InvalidArgument>("this call does not take the handle of {}", object.kind());
}

}  // namespace tensorshm::c
