#include "channel/member.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/text.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"

namespace tensorshm::channel {

using protocol::Presence;

Member::Member(const Store& store, protocol::Join request)
    : name_(request.name), client_({.directory = store.directory(), .autostart = false}) {
  request.member = os::random_id();
  const std::array lifeline{lifeline_.emplace().watched.get()};
  const auto [seat, fds] = detail::Client::of(store)->call(request, lifeline);
  if (fds.size() != 1) fail<FormatError>("the daemon's reply lacks the channel");
  seat_ = seat;
  hub_.emplace(fds[0], sizeof(protocol::Hub));
  lease_ = os::take_lease(fds[0], ticket());
  hub().set_presence(ticket(), Presence::active);
}

void Member::throw_inherited() const {
  fail<Closed>("this end of channel {} is the parent process's; open another in the forked child",
               quote(name_));
}

void Member::throw_removed() const { fail<Closed>("channel {} was removed", quote(name_)); }

template <class Request>
Response<Request> Member::call(const Request& request, std::span<const int> fds, Seconds timeout) {
  try {
    return client_.call(request, fds, timeout);
  } catch (const NotFound&) {
    check_not_removed();
    if (!hub().holder_of(ticket()).is_active()) {
      fail<Closed>("this end of channel {} was closed during the call", quote(name_));
    }
    fail<PeerLost>(
        "the daemon ended before channel {} was set up between this process and its peers; close "
        "every end, and open them again",
        quote(name_));
  }
}

void Member::add_ring(const protocol::RingInfo& info, std::span<const int> fds) {
  call(protocol::AddRing{name_, seat_.channel, info}, fds, forever);
}

Response<protocol::NextRing> Member::next_ring(std::uint64_t after, Seconds timeout) {
  return call(protocol::NextRing{name_, seat_.channel, after}, {}, timeout);
}

void Member::note_gpu_use() {
  if (hub().seats[protocol::seat_of(ticket())].uses_gpu.replace(0, 1)) hub().announce_change();
}

void Member::poke() {
  const std::lock_guard lock(mutex_);
  if (lifeline_) lifeline_->poke();
}

bool Member::look_for_deaths() {
  const std::lock_guard lock(mutex_);
  const os::Clock::time_point now = os::Clock::now();
  if (!lease_ || now - last_look_ < std::chrono::milliseconds(500)) return false;
  last_look_ = now;
  const std::vector<protocol::Ticket> seen_before = std::exchange(seen_dead_, {});
  hub().for_each_occupant([&](const protocol::Occupant& who) {
    const bool has_lease = who.is_present() && who.presence != Presence::joining;
    if (!has_lease || who.ticket == ticket() || os::is_leased(lease_, who.ticket)) return;
    // The daemon gets to mark it first, since only that can count what a dead receiver held.
    if (std::ranges::count(seen_before, who.ticket) == 0) return seen_dead_.push_back(who.ticket);
    hub().set_presence(who.ticket, Presence::dead);
  });
  return true;
}

void Member::leave(Presence as) noexcept {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  if (!lifeline_) return;
  hub().set_presence(ticket(), as);
  lifeline_.reset();
  lease_ = {};
  end_calls();
}

}  // namespace tensorshm::channel
