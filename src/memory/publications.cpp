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
  std::optional<std::uint64_t> lease_number;
  std::optional<os::Clock::time_point> unheld_since{};

  bool is_over() {
    if (!unheld_since && !os::is_leased(manifest, lease_number)) unheld_since = os::Clock::now();
    return unheld_since && os::Clock::now() - *unheld_since >= grace;
  }
};

class Publications {
 public:
  using Queue = std::list<Publication>;

  void add(Publication publication) {
    const std::lock_guard lock(mutex_);
    if (!started_) os::start_thread("tensorshm-lease", [this] { watch(); }).detach();
    started_ = true;
    newest_.push_back(std::move(publication));
    if (newest_.size() > few) older_.splice(older_.end(), newest_, newest_.begin());
    wake_.notify_one();
  }

  void sweep() {
    // A caller counts on the memory that another thread's sweep is just letting go of. That thread
    // may have been parked by an exiting interpreter, so the wait has a limit.
    const std::unique_lock one_at_a_time(
        sweeping_, std::chrono::system_clock::now() + std::chrono::seconds(1));
    std::unique_lock lock(mutex_);
    Queue over = take_over(newest_);
    Queue checked = std::exchange(older_, {});
    lock.unlock();  // Or publishers would wait for a look at every one.
    over.splice(over.end(), take_over(checked));
    lock.lock();
    older_.splice(older_.begin(), checked);
    wake_.notify_one();
    lock.unlock();
  }

  void sweep_some() {
    Queue over;
    const std::lock_guard lock(mutex_);
    Queue in_turn;
    const auto count = static_cast<std::ptrdiff_t>(std::min(older_.size(), few));
    in_turn.splice(in_turn.end(), older_, older_.begin(), std::next(older_.begin(), count));
    over.splice(over.end(), take_over(in_turn));
    over.splice(over.end(), take_over(newest_));
    older_.splice(older_.end(), in_turn);
  }

 private:
  static constexpr std::size_t few = 16;

  /// Destroy the result with no lock held: an owner may run any code.
  static Queue take_over(Queue& from) {
    Queue over;
    for (auto at = from.begin(); at != from.end();) {
      const auto current = at++;
      if (current->is_over()) over.splice(over.end(), from, current);
    }
    return over;
  }

  // The kernel has no way to wait for many locks, so this polls, and only while there is a need.
  void watch() {
    for (;;) {
      {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [this] { return !older_.empty() || !newest_.empty(); });
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      if (!process_is_exiting()) sweep();
    }
  }

  std::recursive_timed_mutex sweeping_;
  std::mutex mutex_;
  std::condition_variable wake_;
  Queue older_;
  Queue newest_;
  bool started_ = false;
};

}  // namespace

void keep_while_leased(os::Fd manifest, std::shared_ptr<void> owners,
                       std::chrono::milliseconds grace, std::optional<std::uint64_t> lease_number) {
  os::process_wide<Publications>().add(
      {std::move(manifest), std::move(owners), grace, lease_number});
}

void release_unheld_publications() { os::process_wide<Publications>().sweep(); }

void release_some_unheld_publications() { os::process_wide<Publications>().sweep_some(); }

}  // namespace tensorshm
