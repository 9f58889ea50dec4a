#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "daemon/memory/account.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {

/// The queue of requests for room, in the order in which they first came. It does no I/O and reads
/// no clock.
///
/// A request waits by asking again and again, so one whose client is dead or paused soon holds up
/// nobody. The queue is not in the replicated state: after a failover it forms anew.
class Turns {
 public:
  using Time = os::Clock::time_point;
  using Duration = os::Clock::duration;

  /// How long any request waits for holders while nothing before it moves, whatever its time-out.
  static constexpr std::chrono::seconds least_patience{2};

  static constexpr std::uint64_t last_place = ~std::uint64_t{0};

  struct Turn {
    /// Its time-out has passed, and so has the least patience.
    bool is_over() const;
    Duration idle() const { return seen - progress; }

    std::uint64_t place = 0;
    std::uint64_t process = 0;  ///< The number of its leases.
    std::optional<Duration> timeout{};
    Time since{};
    Time seen{};
    Time progress{};  ///< When something that it waits for last moved.
    /// What it waits for on each device. Empty while it waits for no room of its own.
    std::map<DeviceKey, std::int64_t> wants{};
    std::string name{};  ///< Of the entry that it is to wake.
    bool found_evicted = false;
    std::optional<Time> deadlocked_since{};
  };

  /// The turn with this id, which is new unless it has asked before. It wants nothing yet.
  Turn& enter(const Id& id, std::uint64_t process, std::optional<Duration> timeout, Time now);
  void leave(const Id& id) { turns_.erase(id); }
  /// Those behind it start their patience anew.
  void note_progress(const Turn& turn);

  /// Whether a request for room must let an earlier one go first.
  bool must_yield(const Turn& turn) const;
  /// The same for one that would hold an entry which is on `device` already.
  bool must_yield_on(const Turn& turn, const DeviceKey& device) const;
  bool is_contested(const DeviceKey& device, Time now) const;
  /// The `busy` requests count although they are silent.
  std::set<std::string> awaited_names(Time now, std::uint64_t up_to_place,
                                      const std::set<Id>& busy) const;
  /// The processes that wait for room with no time-out.
  std::set<std::uint64_t> endless_waiters(Time now) const;

 private:
  std::map<Id, Turn> turns_;
  std::uint64_t places_ = 0;
};

}  // namespace tensorshm::daemon
