#include "channel/member.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/text.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"
#include "tiers/room.hpp"

namespace tensorshm::channel {

using protocol::Presence;

Member::Member(const Store& store, protocol::Join request)
    : name_(request.name), client_({.directory = store.directory(), .autostart = false}) {
  request.member = os::random_id();
  const std::array liveness_pipe{liveness_pipe_.emplace().watched.get()};
  const auto [membership, fds] = detail::Client::of(store)->call(request, liveness_pipe);
  if (fds.size() != 1) fail<FormatError>("the daemon's reply lacks the channel");
  membership_ = membership;
  liveness_pipe_->watched = {};
  const bool has_tail = fds[0].size_bytes() >= sizeof(protocol::ChannelMemory);
  control_.emplace(fds[0],
                   has_tail ? sizeof(protocol::ChannelMemory) : sizeof(protocol::ChannelControl));
  if (has_tail) tail_ = &control_->as<protocol::ChannelMemory>().tail;
  lease_ = os::take_lease(fds[0], member_id());
  control().set_presence(member_id(), Presence::active);
}

void Member::throw_inherited() const {
  fail<Closed>("this end of channel {} is the parent process's; open another in the forked child",
               quote(name_));
}

void Member::throw_removed() const { fail<Closed>("channel {} was removed", quote(name_)); }

void Member::throw_orphaned(std::string_view peer) const {
  fail<PeerLost>(
      "the daemon that knew channel {} has ended, so no new {} can reach this end; close every "
      "end, and open them again",
      quote(name_), peer);
}

template <class Call>
auto Member::with_daemon(const Call& call) {
  try {
    look_for_daemons_end();
    if (!is_orphaned_) return call();
  } catch (const NotFound&) {
    look_for_daemons_end();
  }
  check_not_removed();
  if (!control().state_of(member_id()).is_active()) {
    fail<Closed>("this end of channel {} was closed during the call", quote(name_));
  }
  fail<PeerLost>(
      "the daemon ended before channel {} was set up between this process and its peers; close "
      "every end, and open them again",
      quote(name_));
}

os::MappedFile Member::reserve(const Region& region, const std::function<void()>& allocate,
                               Seconds timeout) {
  return with_daemon([&] { return reserve_and_allocate(client_, {region}, allocate, timeout); });
}

void Member::add_ring(const protocol::RingInfo& info, std::span<const int> fds, Seconds timeout) {
  const protocol::AddRing request{name_, membership_.channel, info};
  with_daemon([&] { return client_.call(request, fds, timeout); });
}

Response<protocol::NextRing> Member::next_ring(std::uint64_t after) {
  const protocol::NextRing request{name_, membership_.channel, after};
  return with_daemon([&] { return client_.call(request); });
}

void Member::note_gpu_use() {
  if (control().members[protocol::member_index(member_id())].uses_gpu.replace(0, 1))
    control().announce_change();
}

void Member::poke() {
  const std::lock_guard lock(mutex_);
  if (liveness_pipe_) liveness_pipe_->poke();
}

// The server and its standby each hold the pipe, and so does every process that replaces one.
bool Member::look_for_daemons_end() {
  const std::lock_guard lock(mutex_);
  if (is_orphaned_ || !liveness_pipe_ || !liveness_pipe_->is_unwatched()) return false;
  // The daemon also lets go of a channel that is removed, or has only closed members.
  if (control().removed.load() != 0 || !control().state_of(member_id()).is_active()) return false;
  is_orphaned_ = true;
  control().announce_change();
  return true;
}

bool Member::look_for_deaths() {
  const bool is_news = look_for_daemons_end();
  const std::lock_guard lock(mutex_);
  const os::Clock::time_point now = os::Clock::now();
  if (!lease_ || (!is_news && now - last_look_ < std::chrono::milliseconds(500))) return false;
  last_look_ = now;
  // The kernel goes through all leases to test one, so a crowd takes turns while it has a daemon.
  const std::uint32_t suspects = is_orphaned_ ? protocol::max_members : 32;
  const std::uint32_t first = next_suspect_;
  next_suspect_ = first + suspects < control().members_used.load() ? first + suspects : 0;
  const std::vector<protocol::MemberId> seen_before = std::exchange(seen_dead_, {});
  control().for_each_member([&](const protocol::MemberState& who) {
    const bool has_lease = who.is_present() && who.presence != Presence::joining;
    if (!has_lease || who.member_id == member_id()) return;
    const bool was_seen = std::ranges::count(seen_before, who.member_id) != 0;
    const bool has_turn = protocol::member_index(who.member_id - first) < suspects;
    if (!(was_seen || has_turn) || os::is_leased(lease_, who.member_id)) return;
    // The daemon gets to mark it first, since only that can count what a dead receiver held.
    if (!was_seen) return seen_dead_.push_back(who.member_id);
    control().set_presence(who.member_id, Presence::dead);
  });
  return true;
}

void Member::leave(Presence as) noexcept {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  if (!liveness_pipe_) return;
  control().set_presence(member_id(), as);
  liveness_pipe_.reset();
  lease_ = {};
  end_calls();
}

}  // namespace tensorshm::channel
