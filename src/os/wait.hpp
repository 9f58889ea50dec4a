#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "tensorshm/error.hpp"
#include "tensorshm/timeout.hpp"

namespace tensorshm::os {

using Clock = std::chrono::steady_clock;

class Deadline {
 public:
  /// Throws InvalidArgument for a negative time or NaN.
  explicit Deadline(Seconds timeout);
  /// The same check alone, for paths on which reading the clock counts.
  static void check(Seconds timeout);

  bool passed(Clock::time_point now = Clock::now()) const { return now >= end_; }
  Seconds left() const { return left(Clock::duration::max()); }
  /// The time left, but at most `limit`.
  Clock::duration left(Clock::duration limit) const {
    return std::clamp(end_ - Clock::now(), Clock::duration::zero(), limit);
  }

 private:
  Clock::time_point end_;
};

/// No wait that a signal does not end goes longer than this without calling check_interrupt().
inline constexpr std::chrono::milliseconds interrupt_interval{50};

/// Lets a host language end a wait: `check` throws, for example after Ctrl-C.
TENSORSHM_API void set_interrupt_check(void (*check)());

/// Runs that check, at most once in each interval on a thread.
void check_interrupt();
void check_interrupt_now();

/// While it lives, those checks on this thread also throw Closed once `closed` is set.
class TENSORSHM_API EndWaitsIf {
 public:
  EndWaitsIf(const std::atomic<bool>& closed, const char* message);
  EndWaitsIf(const EndWaitsIf&) = delete;
  EndWaitsIf& operator=(const EndWaitsIf&) = delete;
  ~EndWaitsIf();

  void check() const;

 private:
  const std::atomic<bool>& closed_;
  const char* message_;
  const EndWaitsIf* outer_;
};

/// How long a wait polls before it first sleeps. The shortest sleep takes about 80 microseconds.
inline constexpr std::chrono::microseconds spin_time{300};

/// A pause that is a small part of the time waited so far.
inline Clock::duration back_off(Clock::duration waited) {
  return std::min<Clock::duration>(waited / 128, std::chrono::milliseconds(10));
}

/// Waits one interval at most for `fd` to have data or hang up.
bool poll_readable(int fd, const Deadline& deadline);

/// The same for as long as it takes. False on the deadline.
bool await_readable(int fd, const Deadline& deadline);

/// Polls `done`, with back-off. False on the deadline.
template <class Done>
bool poll_until(const Deadline& deadline, const Done& done) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    if (deadline.passed()) return false;
    const Clock::duration waited = Clock::now() - start;
    if (waited < spin_time) continue;
    check_interrupt();
    std::this_thread::sleep_for(deadline.left(back_off(waited)));
  }
  return true;
}

}  // namespace tensorshm::os
