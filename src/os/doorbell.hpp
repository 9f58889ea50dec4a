#pragma once

#include <cstdint>
#include <utility>

#include "os/shared_word.hpp"
#include "os/wait.hpp"

namespace tensorshm::os {

/// Wakes sleepers in any process that has it mapped. With nobody asleep, ringing is one load. It
/// keeps no count of sleepers, so one that is killed leaves nothing wrong behind.
class Doorbell {
 public:
  /// Call it after announcing a change. True if anybody may have been asleep.
  bool ring() {
    if ((word_.load() & armed) == 0) return false;
    wake_all();
    return true;
  }
  /// Also wakes those that a ringer left asleep when it was killed.
  TENSORSHM_API void wake_all();

  /// To sleep: arm, look for the change once more, and pass the result of this to sleep().
  std::uint32_t arm() { return word_.set_bits(armed); }
  /// Returns early after a ring since arm(). A signal makes it run the interrupt check.
  void sleep(std::uint32_t armed_as, Clock::duration limit);

 private:
  friend class EitherBell;
  static constexpr std::uint32_t armed = 1;  // The other bits count rings.

  SharedWord<std::uint32_t> word_;
};

/// Sleeps until one of two bells rings. They may be the same bell, and must be unless is_offered().
class EitherBell {
 public:
  using Armed = std::pair<std::uint32_t, std::uint32_t>;

  /// It takes Linux 5.16, and a sandbox may refuse it.
  static bool is_offered();

  EitherBell(Doorbell& first, Doorbell& second) : first_(first), second_(second) {}

  Armed arm() { return {first_.arm(), second_.arm()}; }
  void sleep(Armed armed_as, Clock::duration limit);

 private:
  Doorbell& first_;
  Doorbell& second_;
};

/// What a look at shared memory found.
enum class Progress : std::uint8_t {
  done,
  pending,  ///< It depends on a GPU, whose writes ring no bell.
  idle,     ///< A bell will ring.
};

/// Calls `look` until it is done: without a pause at first, then with back-off while that is
/// pending, and else only when `bell` rings. `on_quiet` runs at least once a second, and before
/// giving up. False on the deadline.
template <class Bell, class Look, class OnQuiet>
bool wait_at(Bell& bell, const Deadline& deadline, const Look& look, const OnQuiet& on_quiet) {
  using namespace std::chrono_literals;
  Progress progress = Progress::idle;
  Clock::time_point start = Clock::now();
  Clock::time_point yielded = start;
  for (Clock::time_point now = start; !deadline.passed(now); now = Clock::now()) {
    const Clock::duration waited = now - start;
    if (waited < spin_time) {
      for (int turn = 0; turn < 8; ++turn) {
        progress = look();
        if (progress == Progress::done) return true;
      }
      // With fewer processors than processes, the peer may be waiting for this one.
      if (now - yielded > 10us) {
        std::this_thread::yield();
        yielded = Clock::now();
      }
      continue;
    }
    const auto armed_as = bell.arm();
    const Progress before = std::exchange(progress, look());
    if (progress == Progress::done) return true;
    if (progress == Progress::pending && before == Progress::idle) {
      start = now;
      continue;
    }
    check_interrupt();
    on_quiet();
    bell.sleep(armed_as, deadline.left(progress == Progress::pending
                                           ? back_off(waited)
                                           : std::clamp<Clock::duration>(waited, 50ms, 1s)));
  }
  on_quiet();
  return look() == Progress::done;
}

}  // namespace tensorshm::os
