#pragma once

#include <sys/timerfd.h>

#include "os/event_loop.hpp"

namespace tensorshm::os {

/// Runs a handler on an event loop, once for each start().
class Timer {
 public:
  Timer(EventLoop& events, std::function<void()> handler)
      : watch_(events, checked_fd(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "make a timer"),
               [this, handler = std::move(handler)] {
                 start({});
                 handler();
               }) {}

  /// In the place of any earlier start. A delay of zero stops it.
  void start(std::chrono::milliseconds delay) const {
    const itimerspec once{.it_interval = {},
                          .it_value = {delay.count() / 1000, delay.count() % 1000 * 1'000'000}};
    ::timerfd_settime(watch_.fd().get(), 0, &once, nullptr);
  }

 private:
  EventLoop::Watch watch_;
};

}  // namespace tensorshm::os
