#pragma once

#include <pthread.h>

#include <string_view>

#include "tensorshm/tensorshm.h"

namespace tensorshm::c {

/// Makes `message` the thread's last, and returns `status`.
tshm_status report(const char* function, tshm_status status, std::string_view message) noexcept;

/// The same for the exception that is being handled.
tshm_status report_exception(const char* function) noexcept;

/// Runs the body of a C function. Cancelling a thread unwinds it as an exception does, and that one
/// must not be caught, so it waits until the call has returned.
template <class Body>
tshm_status call(const char* function, const Body& body) noexcept {
  int cancel_state = 0;
  ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  tshm_status status = TSHM_OK;
  try {
    body();
  } catch (...) {
    status = report_exception(function);
  }
  ::pthread_setcancelstate(cancel_state, &cancel_state);
  return status;
}

}  // namespace tensorshm::c
