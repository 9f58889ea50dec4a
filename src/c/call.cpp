#include "c/call.hpp"

#include <fmt/format.h>

#include <array>

#include "core/text.hpp"
#include "tensorshm/error.hpp"

namespace tensorshm::c {
namespace {

static_assert(TSHM_SYSTEM_ERROR == static_cast<int>(ErrorCode::system) &&
              TSHM_DEVICE_ERROR == static_cast<int>(ErrorCode::device));

// No std::string, so that reporting cannot fail, and works in a thread's or the process's exit.
thread_local std::array<char, 4096> last_error{};

}  // namespace

tshm_status report(const char* function, tshm_status status, std::string_view message) noexcept {
  char* const start = last_error.data();
  char* end = fmt::format_to_n(start, last_error.size() - 1, "{}: {}", function, message).out;
  while (!is_utf8({start, end})) --end;  // It may have been cut within a character.
  *end = '\0';
  return status;
}

tshm_status report_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(function, static_cast<tshm_status>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return report(function, TSHM_OUT_OF_MEMORY, "this process is out of memory");
  } catch (const std::exception& error) {
    return report(function, TSHM_SYSTEM_ERROR, error.what());
  } catch (...) {
    return report(function, TSHM_SYSTEM_ERROR, "a callback threw an exception");
  }
}

}  // namespace tensorshm::c

const char* tshm_last_error() { return tensorshm::c::last_error.data(); }

const char* tshm_library_version() { return TENSORSHM_RELEASE; }
