#include "daemon/server/closer.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <iterator>

#include "os/lease.hpp"
#include "os/process.hpp"

namespace tensorshm::daemon {

void RetiredFds::add(RetiredFds other) {
  std::ranges::move(other.leases, std::back_inserter(leases));
  std::ranges::move(other.fds, std::back_inserter(fds));
  nbytes += other.nbytes;
}

Closer::Closer(os::EventLoop& events)
    : finished_(events, os::checked_fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd"),
                [this] { report(); }),
      thread_(os::start_thread("closer", [this] { work(); })),
      in_passing_([this](os::Fd fd) {
        std::vector<os::SharedFd> one;
        one.push_back(os::share(std::move(fd)));
        enqueue(std::move(one), [] {});
      }) {}

Closer::~Closer() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Closer::close(RetiredFds retired, std::function<void()> done) {
  for (const os::SharedFd& lease : retired.leases) os::end_lease(*lease);
  std::ranges::move(retired.leases, std::back_inserter(retired.fds));
  if (retired.nbytes > os::SlowCloses::quick_bytes)
    return enqueue(std::move(retired.fds), std::move(done));
  {
    const os::SlowCloses on_the_spot(nullptr);
    retired.fds.clear();
  }
  done();
}

void Closer::after_all(std::function<void()> done) {
  callbacks_.empty() ? done() : enqueue({}, std::move(done));
}

void Closer::enqueue(std::vector<os::SharedFd> fds, std::function<void()> done) {
  callbacks_.push_back(std::move(done));
  const std::lock_guard lock(mutex_);
  queue_.push_back(std::move(fds));
  wake_.notify_one();
}

void Closer::work() {
  std::unique_lock lock(mutex_);
  for (;;) {
    wake_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    std::vector<os::SharedFd> fds = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    fds.clear();
    ::eventfd_write(finished_.fd().get(), 1);
    lock.lock();
  }
}

void Closer::report() {
  eventfd_t count = 0;
  ::eventfd_read(finished_.fd().get(), &count);
  for (; count > 0; --count) {
    const std::function<void()> done = std::move(callbacks_.front());
    callbacks_.pop_front();
    done();
  }
}

}  // namespace tensorshm::daemon
