#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "os/event_loop.hpp"

namespace tensorshm::daemon {

/// What is let go of once the replicated state has been committed without it. Until then, a new
/// server could still need it.
struct RetiredFds {
  void add(RetiredFds other);

  std::vector<os::SharedFd> leases{};  ///< They end, even if the descriptors are kept.
  std::vector<os::SharedFd> fds{};
  std::uint64_t nbytes = 0;  ///< What closing `fds` may free.
};

/// Closes large segments on a thread of its own: the last close frees the memory, which takes a
/// second for a few gigabytes, and other clients must not wait for that. It also takes those that
/// the event loop's thread drops in passing, as when a client hangs up.
class Closer {
 public:
  explicit Closer(os::EventLoop& events);
  Closer(const Closer&) = delete;
  Closer& operator=(const Closer&) = delete;
  ~Closer();

  /// Calls `done` on the event loop's thread, once it has let go of them.
  void close(RetiredFds retired, std::function<void()> done = [] {});
  /// The same for all that it has been given so far.
  void after_all(std::function<void()> done);

 private:
  void enqueue(std::vector<os::SharedFd> fds, std::function<void()> done);
  void work();
  void report();

  os::EventLoop::Watch finished_;
  std::deque<std::function<void()>> callbacks_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::vector<os::SharedFd>> queue_;
  bool stopping_ = false;
  std::thread thread_;
  os::SlowCloses in_passing_;
};

}  // namespace tensorshm::daemon
