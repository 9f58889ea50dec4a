#include "os/log.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "core/text.hpp"

namespace tensorshm::os {
namespace {

const char* log_target() noexcept {
  static const char* const target = []() -> const char* {
    const char* given = std::getenv("TENSORSHM_LOG");
    const std::string_view text = given != nullptr ? given : "";
    return text.empty() || text == "0" ? nullptr : ::strdup(given);
  }();
  return target;
}

std::string time_now() {
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%T", ::gmtime_r(&now.tv_sec, &parts));
  return fmt::format("{}.{:06}Z", text.data(), now.tv_nsec / 1000);
}

}  // namespace

bool is_logging() noexcept { return log_target() != nullptr; }

// The file is opened for each line, so it can be rotated, and no descriptor reaches a child.
void write_log(std::string_view message) noexcept {
  const int saved_errno = errno;
  const bool to_stderr = std::string_view(log_target()) == "1";
  constexpr int flags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK;
  const int fd = to_stderr ? STDERR_FILENO : ::open(log_target(), flags, 0600);
  try {
    const std::string line =
        fmt::format("{} tensorshm[{}] {}\n", time_now(), ::getpid(), printable(message));
    // A full pipe would stop this thread, and a broken one would end the process.
    if (pollfd state{fd, POLLOUT, 0}; ::poll(&state, 1, 0) == 1 && state.revents == POLLOUT) {
      [[maybe_unused]] const ssize_t written = ::write(fd, line.data(), line.size());
    }
  } catch (const std::exception&) {
    // A log must not change what the program does.
  }
  if (!to_stderr && fd >= 0) ::close(fd);
  errno = saved_errno;
}

}  // namespace tensorshm::os
