#include "c/call.hpp"
#include "c/handles.hpp"
#include "channel/sender.hpp"
#include "store/follower.hpp"

namespace tensorshm::c {
namespace {

// Dropping the object is not enough: a call that waits on it holds it, and so may a tensor.
void close_handle(const void* handle) {
  std::visit(
      [](auto& value) {
        if constexpr (requires { value.close(); }) value.close();
        if constexpr (requires { value.cancel(); }) value.cancel();
        if constexpr (requires { end_waits(value); }) end_waits(value);
      },
      remove_handle(handle)->value);
}

}  // namespace
}  // namespace tensorshm::c

using namespace tensorshm;
using namespace tensorshm::c;

tshm_status tshm_close(void* handle) {
  return call(__func__, [&] { close_handle(handle); });
}

tshm_status tshm_abort_sender(tshm_sender* sender) {
  return call(__func__, [&] {
    detail::SenderCore::of(*find<Sender>(sender)).note_failure();
    close_handle(sender);
  });
}
