#include "os/wait.hpp"

#include <poll.h>

#include <utility>

#include "core/fail.hpp"
#include "os/system_error.hpp"

namespace tensorshm::os {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local const EndWaitsIf* end_condition = nullptr;

}  // namespace

void Deadline::check(Seconds timeout) {
  if (!(timeout.count() >= 0)) {
    fail<InvalidArgument>("a time-out must be zero or more seconds, not {}", timeout.count());
  }
}

Deadline::Deadline(Seconds timeout) {
  check(timeout);
  constexpr Seconds century{3.2e9};
  end_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(timeout, century));
}

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  thread_local Clock::time_point next;
  const bool is_wanted = interrupt_check.load() != nullptr || end_condition != nullptr;
  if (!is_wanted || Clock::now() < next) return;
  next = Clock::now() + interrupt_interval;
  check_interrupt_now();
}

void check_interrupt_now() {
  const EndWaitsIf* const condition = end_condition;
  if (const auto check = interrupt_check.load()) {
    // A signal's handler may have waits of its own.
    static const std::atomic<bool> never{false};
    const EndWaitsIf in_handler(never, "");
    check();
  }
  if (condition != nullptr) condition->check();
}

EndWaitsIf::EndWaitsIf(const std::atomic<bool>& closed, const char* message)
    : closed_(closed), message_(message), outer_(std::exchange(end_condition, this)) {}

EndWaitsIf::~EndWaitsIf() { end_condition = outer_; }

void EndWaitsIf::check() const {
  if (closed_) throw Closed(message_);
}

bool poll_readable(int fd, const Deadline& deadline) {
  pollfd request{fd, POLLIN, 0};
  const timespec pause{0, std::chrono::nanoseconds(deadline.left(interrupt_interval)).count()};
  const int ready = ::ppoll(&request, 1, &pause, nullptr);
  if (ready < 0 && errno != EINTR) throw_errno("wait");
  if (ready <= 0) check_interrupt();
  return ready > 0;
}

bool await_readable(int fd, const Deadline& deadline) {
  while (!poll_readable(fd, deadline)) {
    if (deadline.passed()) return false;
  }
  return true;
}

}  // namespace tensorshm::os
