#include "client/account.hpp"

namespace tensorshm {

bool wait_for_freeing(detail::Client& client, Seconds timeout) {
  try {
    client.call(protocol::Usage{true}, {}, timeout);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::optional<protocol::Usage::Reply> ask_usage(detail::Client& client) {
  try {
    return client.call(protocol::Usage{}).body;
  } catch (const Unsupported&) {
    return std::nullopt;
  }
}

}  // namespace tensorshm
