#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "channel/mapped_ring.hpp"

namespace tensorshm::channel {

/// Gets a receiver's rings from the daemon, and maps them. It does that on a thread which exists
/// only meanwhile, so a daemon that does not answer holds up no ring that is open. Thread-safe.
class RingOpener {
 public:
  struct Opened {
    std::vector<std::shared_ptr<MappedRing>> rings;  ///< Oldest first.
    /// The number of the last ring that has been dealt with.
    std::uint64_t last = 0;
    std::exception_ptr error;
  };

  /// Each ring keeps `stay`.
  RingOpener(std::shared_ptr<Member> member, std::shared_ptr<void> stay, bool copy_on_write);
  RingOpener(const RingOpener&) = delete;
  RingOpener& operator=(const RingOpener&) = delete;
  ~RingOpener() { stop(); }

  /// For a receiver that is joining. It works on the caller's thread, and throws.
  void open_first(std::uint64_t up_to);
  /// Returns at once, and rings the bell for arrivals later. It does nothing while an error has not
  /// been collected.
  void request(std::uint64_t up_to);
  /// Whether it is at work, and the daemon has not left it waiting for longer than its grace.
  bool is_advancing();
  /// Waits while it is advancing towards that ring. The interrupt check runs with no lock held.
  void await(std::uint64_t up_to, const os::Deadline& deadline);
  Opened collect();
  /// Lets go of everything. The member's calls must have been ended.
  void stop() noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool is_advancing(const Lock& lock) const;
  void work();
  void open_next(Lock& lock, bool has_joined);
  std::shared_ptr<MappedRing> map(MappedRing::Parts parts, std::span<const os::Fd> fds) const;

  std::shared_ptr<Member> member_;
  bool copy_on_write_;
  std::mutex mutex_;
  std::condition_variable advanced_;
  std::shared_ptr<void> stay_;  // Null once it has been stopped.
  Opened opened_;
  std::uint64_t wanted_ = 0;
  bool is_working_ = false;
  std::optional<os::Clock::time_point> asked_at_;  // Set until the daemon answers.
  std::thread thread_;
};

}  // namespace tensorshm::channel
