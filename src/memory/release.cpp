#include "memory/release.hpp"

#include <condition_variable>
#include <mutex>
#include <set>

#include "os/exit.hpp"
#include "os/process.hpp"

namespace tensorshm {
namespace {

using namespace std::chrono_literals;

struct Release {
  std::vector<Backend*> gpus;
  std::vector<Event> marks;
  std::shared_ptr<void> resources;
};

class Releaser {
 public:
  void submit(Release release) {
    os::run_at_exit<stop_at_exit>(!release.gpus.empty() || !release.marks.empty());
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(release));
    ++submitted_;
    wake_.notify_one();
    if (started_ || exiting_) return;
    os::start_thread("tensorshm-free", [this] { work(); }).detach();
    started_ = true;
  }

  bool finish(const os::Deadline& deadline) {
    const std::uint64_t wanted = submitted_;
    return os::poll_until(deadline, [&] { return finished_ >= wanted || exiting_; });
  }

  /// Empty while the driver is being drained or torn down.
  std::shared_lock<std::shared_mutex> try_to_use_driver() {
    if (exiting_) return {};
    return {draining_, std::try_to_lock};
  }

  std::unique_lock<std::shared_mutex> lock_out_driver_users() {
    return std::unique_lock(draining_);
  }

  void drain(Backend& gpu) {
    const auto exclusive = lock_out_driver_users();
    if (!exiting_) gpu.streams().drain();
  }

  void drain_peers(Backend& gpu) {
    for (Backend* peer : peers_of(gpu)) keep_trying([&] { drain(*peer); });
  }

  bool exiting() const { return exiting_; }

  void defer_to(std::weak_ptr<const PeerWaits> waits) {
    const std::lock_guard lock(mutex_);
    std::erase_if(peer_waits_, [](const auto& weak) { return weak.expired(); });
    peer_waits_.push_back(std::move(waits));
  }

 private:
  static void stop_at_exit() { os::process_wide<Releaser>().stop(); }

  // The kernel frees everything at exit, but the driver must not be torn down under this thread.
  void stop() {
    std::unique_lock lock(mutex_);
    exiting_ = true;
    idle_.wait_for(lock, 10s, [this] { return !busy_; });
  }

  void work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      wake_.wait(lock, [this] { return !queue_.empty() && !exiting_; });
      std::swap(batch_, queue_);
      busy_ = true;
      lock.unlock();
      if (wait_for_batch()) {
        const std::size_t count = batch_.size();
        batch_.clear();
        finished_ += count;
      }
      lock.lock();
      busy_ = false;
      idle_.notify_all();
    }
  }

  bool wait_for_batch() {
    std::set<Backend*> gpus;
    for (const Release& release : batch_) {
      gpus.insert(release.gpus.begin(), release.gpus.end());
      for (const Event& mark : release.marks) {
        keep_trying([&] {
          os::poll_until(os::Deadline(forever), [&] { return exiting_ || mark.reached(); });
        });
      }
    }
    if (!gpus.empty()) keep_trying([this] { wait_for_other_ranks(); });
    for (Backend* gpu : std::set(gpus)) {
      const std::vector<Backend*> peers = peers_of(*gpu);
      gpus.insert(peers.begin(), peers.end());
    }
    for (Backend* gpu : gpus) keep_trying([&] { drain(*gpu); });
    return !exiting_;
  }

  std::vector<Backend*> peers_of(Backend& gpu) const {
    std::vector<Backend*> peers;
    if (!exiting_) keep_trying([&] { peers = gpu.memory().peers_in_use(); });
    return peers;
  }

  void wait_for_other_ranks() {
    std::unique_lock lock(mutex_);
    const auto all = peer_waits_;
    lock.unlock();
    const os::Deadline patience(1s);  // A training loop always has some queued.
    const auto is_in_the_way = [&](const auto& weak) {
      const auto waits = weak.lock();
      return waits && (waits->is_blocked() || (!patience.passed() && waits->has_queued()));
    };
    os::poll_until(os::Deadline(forever),
                   [&] { return exiting_ || std::ranges::none_of(all, is_in_the_way); });
  }

  // An error that persists means that the context is dead, and then nothing in it runs any more.
  template <class Wait>
  static void keep_trying(const Wait& wait) {
    for (int tries = 0; tries < 3; ++tries) {
      try {
        return wait();
      } catch (const Error&) {
        std::this_thread::sleep_for(1ms);
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable idle_;
  std::vector<Release> queue_;
  std::vector<Release> batch_;
  std::vector<std::weak_ptr<const PeerWaits>> peer_waits_;
  bool started_ = false;
  bool busy_ = false;
  std::shared_mutex draining_;
  std::atomic<bool> exiting_{false};
  std::atomic<std::uint64_t> submitted_{0};
  std::atomic<std::uint64_t> finished_{0};
};

}  // namespace

void release_after_work(std::vector<Backend*> gpus, std::vector<Event> marks,
                        std::shared_ptr<void> resources) noexcept {
  try {
    os::process_wide<Releaser>().submit({std::move(gpus), std::move(marks), std::move(resources)});
  } catch (const std::exception&) {
    // No thread could be started. The release stays queued, and the next one tries again.
  }
}

void keep_until_done(Backend& gpu, StreamRef stream, std::shared_ptr<void> owner) {
  std::vector<Event> marks;
  marks.emplace_back(gpu).record(stream);
  release_after_work({}, std::move(marks), std::move(owner));
}

void defer_drains_to(std::weak_ptr<const PeerWaits> waits) {
  os::process_wide<Releaser>().defer_to(std::move(waits));
}

void try_to_mark(Backend& gpu, StreamRef stream, std::vector<Event>& marks) noexcept {
  try {
    const auto permit = try_to_use_driver();
    if (!permit) return;
    std::erase_if(marks, [](const Event& mark) { return mark.reached(); });
    Event mark(gpu);
    if (mark.try_record(stream, 0)) marks.push_back(std::move(mark));
  } catch (const std::exception&) {
    // The wait for the whole GPU covers this stream too.
  }
}

std::shared_lock<std::shared_mutex> try_to_use_driver() {
  return os::process_wide<Releaser>().try_to_use_driver();
}

std::unique_lock<std::shared_mutex> lock_out_driver_users() {
  return os::process_wide<Releaser>().lock_out_driver_users();
}

void drain_now(Backend& gpu) { os::process_wide<Releaser>().drain(gpu); }

void drain_peers_now(Backend& gpu) { os::process_wide<Releaser>().drain_peers(gpu); }

bool process_is_exiting() { return os::process_wide<Releaser>().exiting(); }

bool finish_releases(const os::Deadline& deadline) {
  return os::process_wide<Releaser>().finish(deadline);
}

}  // namespace tensorshm
