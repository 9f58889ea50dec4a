#pragma once

#include <cstdint>
#include <set>

#include "os/wait.hpp"

namespace tensorshm::channel {

/// Decides which of a sender's threads may take space. The call that has waited longest has the
/// first claim, or else small messages would take each piece before a large one could fit.
///
/// A receiver may need those small messages before it lets go of anything, though. So when no space
/// has returned for a while, the others may pass for as long again, and that while then doubles, so
/// as to outlast a receiver that is merely slow. It reads no clock. Not thread-safe.
class Turns {
 public:
  using Ticket = std::uint64_t;
  using Time = os::Clock::time_point;
  /// For a call that is not waiting yet.
  static constexpr Ticket no_ticket = 0;

  Ticket join(Time now);
  void leave(Ticket ticket, Time now);

  /// Whether another call has waited longer.
  bool is_behind(Ticket ticket) const { return !waiting_.empty() && *waiting_.begin() != ticket; }
  /// `slots_freed` is any count that changes when space returns.
  void observe(std::uint64_t slots_freed, Time now);
  /// Whether a call that is behind must leave the space alone. `all_received` says that receivers
  /// have nothing left to take, and so may be waiting for that call.
  bool holds_back(bool all_received, Time now);

 private:
  void start_turn(Time now);

  std::set<Ticket> waiting_;
  Ticket last_ticket_ = no_ticket;
  std::uint64_t slots_freed_ = 0;
  Time holds_from_;
  Time quiet_since_;
  os::Clock::duration patience_{};
};

}  // namespace tensorshm::channel
