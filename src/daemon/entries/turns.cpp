#include "daemon/entries/turns.hpp"

#include <algorithm>

namespace tensorshm::daemon {
namespace {

using namespace std::chrono_literals;

// A client asks every 10 ms or sooner. One that has been silent keeps its place for a while, since
// it may be copying a victim.
constexpr auto longest_pause = 500ms;
constexpr auto place_is_kept = 1min;
// Nobody yields for longer to a request that gets nowhere, since that one may be waiting for them.
constexpr auto longest_yield = 10s;
// Enough for those that wait to have one more look.
constexpr auto least_yield = 50ms;

bool is_waiting(const Turns::Turn& turn, Turns::Time now) {
  return now - turn.seen < longest_pause;
}

}  // namespace

bool Turns::Turn::is_over() const {
  return timeout && seen - since >= *timeout && idle() >= least_patience;
}

Turns::Turn& Turns::enter(const Id& id, std::uint64_t process, std::optional<Duration> timeout,
                          Time now) {
  std::erase_if(turns_, [&](const auto& item) { return now - item.second.seen > place_is_kept; });
  const auto [found, is_new] = turns_.try_emplace(id);
  Turn& turn = found->second;
  if (is_new) turn = {++places_, process, timeout, now};
  if (is_new || !is_waiting(turn, now)) turn.progress = now;
  turn.seen = now;
  turn.wants.clear();
  return turn;
}

void Turns::note_progress(const Turn& turn) {
  for (auto& [id, other] : turns_) {
    if (other.place >= turn.place) other.progress = turn.seen;
  }
}

bool Turns::must_yield(const Turn& turn) const {
  if (turn.is_over()) return false;
  const auto is_wanted_too = [&](const auto& want) { return turn.wants.contains(want.first); };
  // Then whatever room would serve this turn serves that one, so yielding cannot block both.
  const auto is_no_larger = [&](const auto& want) {
    return is_wanted_too(want) && want.second <= turn.wants.at(want.first);
  };
  return std::ranges::any_of(turns_, [&](const auto& item) {
    const Turn& other = item.second;
    return other.place < turn.place && is_waiting(other, turn.seen) &&
           std::ranges::any_of(other.wants, is_wanted_too) &&
           (turn.idle() < longest_yield || std::ranges::all_of(other.wants, is_no_larger));
  });
}

bool Turns::must_yield_on(const Turn& turn, const DeviceKey& device) const {
  const Duration waited = turn.seen - turn.since;
  if (turn.idle() >= longest_yield) return false;
  if (turn.timeout && waited >= std::max<Duration>(*turn.timeout, least_yield)) return false;
  return std::ranges::any_of(turns_, [&](const auto& item) {
    const Turn& other = item.second;
    return other.place < turn.place && is_waiting(other, turn.seen) && other.wants.contains(device);
  });
}

bool Turns::is_contested(const DeviceKey& device, Time now) const {
  return std::ranges::any_of(turns_, [&](const auto& item) {
    return is_waiting(item.second, now) && item.second.wants.contains(device);
  });
}

std::set<std::string> Turns::awaited_names(Time now, std::uint64_t up_to_place,
                                           const std::set<Id>& busy) const {
  std::set<std::string> names;
  for (const auto& [id, turn] : turns_) {
    if ((is_waiting(turn, now) || busy.contains(id)) && turn.place <= up_to_place)
      names.insert(turn.name);
  }
  return names;
}

std::set<std::uint64_t> Turns::endless_waiters(Time now) const {
  std::set<std::uint64_t> processes;
  for (const auto& [id, turn] : turns_) {
    if (is_waiting(turn, now) && !turn.timeout && !turn.wants.empty())
      processes.insert(turn.process);
  }
  return processes;
}

}  // namespace tensorshm::daemon
