#include "memory/publications.hpp"

#include <condition_variable>
#include <list>
#include <optional>

#include "memory/release.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"

namespace tensorshm {
namespace {

struct Publication {
  os::Fd manifest;
  std::shared_ptr<void> owners;
  std::chrono::milliseconds grace;
  std::optional<os::Clock::time_point> unheld_since{};

  bool is_over() {
    if (!unheld_since && !os::is_leased(manifest)) unheld_since = os::Clock::now();
    return unheld_since && os::Clock::now() - *unheld_since >= grace;
  }
};

class Publications {
 public:
  void add(Publication publication) {
    const std::lock_guard lock(mutex_);
    if (!started_) os::start_thread("tensorshm-lease", [this] { watch(); }).detach();
    started_ = true;
    live_.push_back(std::move(publication));
    wake_.notify_one();
  }

  void sweep() {
    // A caller counts on the memory that another thread's sweep is just letting go of. That thread
    // may have been parked by an exiting interpreter, so the wait has a limit.
    const std::unique_lock one_at_a_time(
        sweeping_, std::chrono::system_clock::now() + std::chrono::seconds(1));
    // Destroyed after the list is unlocked: an owner may run any code.
    std::list<Publication> over;
    const std::lock_guard lock(mutex_);
    for (auto at = live_.begin(); at != live_.end();) {
      const auto current = at++;
      if (current->is_over()) over.splice(over.end(), live_, current);
    }
  }

 private:
  // The kernel has no way to wait for many locks, so this polls, and only while there is a need.
  void watch() {
    for (;;) {
      {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [this] { return !live_.empty(); });
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      if (!process_is_exiting()) sweep();
    }
  }

  std::recursive_timed_mutex sweeping_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::list<Publication> live_;
  bool started_ = false;
};

}  // namespace

void keep_while_leased(os::Fd manifest, std::shared_ptr<void> owners,
                       std::chrono::milliseconds grace) {
  os::process_wide<Publications>().add({std::move(manifest), std::move(owners), grace});
}

void release_unheld_publications() { os::process_wide<Publications>().sweep(); }

}  // namespace tensorshm
