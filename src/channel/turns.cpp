#include "channel/turns.hpp"

namespace tensorshm::channel {

using namespace std::chrono_literals;

Turns::Ticket Turns::join(Time now) {
  if (waiting_.empty()) start_turn(now);
  waiting_.insert(++last_ticket_);
  return last_ticket_;
}

void Turns::leave(Ticket ticket, Time now) {
  if (!is_behind(ticket)) start_turn(now);
  waiting_.erase(ticket);
}

// Threads that keep a fast channel full would lose much by waking each other in strict order.
void Turns::start_turn(Time now) {
  holds_from_ = quiet_since_ = now + 2ms;
  patience_ = 50ms;
}

void Turns::observe(std::uint64_t slots_freed, Time now) {
  if (slots_freed != slots_freed_) quiet_since_ = std::max(quiet_since_, now);
  slots_freed_ = slots_freed;
}

bool Turns::holds_back(bool all_received, Time now) {
  if (now < holds_from_) return false;
  const auto patience = std::min<os::Clock::duration>(patience_, all_received ? 1s : 60s);
  if (now - quiet_since_ < patience) return true;
  holds_from_ = quiet_since_ = now + patience;
  patience_ = 2 * patience;
  return false;
}

}  // namespace tensorshm::channel
