#include "os/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <ctime>

namespace tensorshm::os {
namespace {

// Older kernel headers lack futex_waitv and its struct.
constexpr long futex_waitv_call = 449;
struct AwaitedWord {
  std::uint64_t value = 0;
  std::uint64_t address = 0;
  std::uint32_t flags = 2;  // It has 32 bits, and is shared between processes.
  std::uint32_t reserved = 0;
};

timespec to_timespec(Clock::duration time) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  return {seconds.count(), std::chrono::nanoseconds(time - seconds).count()};
}

}  // namespace

void Doorbell::wake_all() {
  // If this fails, the word has changed all the same, and a new sleeper looks again first.
  const std::uint32_t seen = word_.load();
  word_.replace(seen, (seen | armed) + 1);
  ::syscall(SYS_futex, word_.address(), FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Doorbell::sleep(std::uint32_t armed_as, Clock::duration limit) {
  const timespec pause = to_timespec(limit);
  if (::syscall(SYS_futex, word_.address(), FUTEX_WAIT, armed_as, &pause, nullptr, 0) != 0 &&
      errno == EINTR) {
    check_interrupt_now();
  }
}

bool EitherBell::is_offered() {
  static const bool offered =
      ::syscall(futex_waitv_call, nullptr, 0, 0, nullptr, 0) != 0 && errno == EINVAL;
  return offered;
}

void EitherBell::sleep(Armed armed_as, Clock::duration limit) {
  if (&first_ == &second_) return first_.sleep(armed_as.first, limit);
  const std::array words{
      AwaitedWord{armed_as.first, reinterpret_cast<std::uintptr_t>(first_.word_.address())},
      AwaitedWord{armed_as.second, reinterpret_cast<std::uintptr_t>(second_.word_.address())}};
  const timespec end = to_timespec(Clock::now().time_since_epoch() + limit);
  if (::syscall(futex_waitv_call, words.data(), words.size(), 0, &end, CLOCK_MONOTONIC) < 0 &&
      errno == EINTR) {
    check_interrupt_now();
  }
}

}  // namespace tensorshm::os
