#include "group/membership.hpp"

#include <array>
#include <bit>

#include "core/limits.hpp"
#include "core/text.hpp"
#include "group/failure.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"
#include "tiers/room.hpp"

namespace tensorshm::group {

Membership::Membership(const Store& store, std::string_view name, const GroupOptions& options,
                       DeviceKind kind)
    : name_(name),
      rank_(options.rank),
      size_(options.size),
      timeout_(options.timeout),
      deadline_(options.timeout),
      client_({.directory = store.directory(), .autostart = false}) {
  check_name(name);
  check_rank(rank_, size_);
  const protocol::JoinGroup request{
      .name = name_, .member = os::random_id(), .rank = rank_, .size = size_, .kind = kind};
  const std::array liveness_pipe{liveness_pipe_.emplace().watched.get()};
  const auto [id, fds] = detail::Client::of(store)->call(request, liveness_pipe, deadline_.left());
  if (fds.size() != 1) fail<FormatError>("the daemon's reply lacks the group");
  id_ = id;
  liveness_pipe_->watched = {};
  memory_ = std::make_shared<os::SharedMemory>(fds[0], sizeof(protocol::GroupControl));
  wait_for_everybody(*detail::Client::of(store));
  lease_ = os::take_lease(fds[0], rank_);
  control().leased.set_bits(protocol::only(rank_));
  watchdog_.emplace(control(), lease_, rank_, size_, options.timeout);
}

void Membership::wait_for_everybody(const detail::Client& store) const {
  protocol::Ranks missing = 0;
  // The daemon also lets go of a group that has failed or has met, but only after it shows that.
  bool is_unwatched = false;
  const auto look = [&] {
    throw_failure(control(), name_);
    missing = protocol::all_ranks(size_) & ~control().joined.load();
    if (missing != 0) store.check_open();
    return missing == 0 || is_unwatched ? os::Progress::done : os::Progress::idle;
  };
  os::wait_at(control().bell, deadline_, look, [&] {
    is_unwatched = liveness_pipe_->is_unwatched();
    if (is_unwatched) control().bell.wake_all();
  });
  if (missing == 0) return;
  if (is_unwatched) {
    fail<PeerLost>("the daemon that knew group {} ended before {} had joined; form a new group",
                   quote(name_), describe_ranks(missing));
  }
  fail<Timeout>(
      "{} of group {} did not join within {} s; see that every rank uses the directory {}",
      describe_ranks(missing), quote(name_), timeout_.count(), quote(client_.directory().native()));
}

void Membership::check() const {
  fail_if_stuck(control(), rank_, size_);
  throw_failure(control(), name_);
}

void Membership::check_complete() const {
  if (const protocol::Ranks left = control().left.load(); left != 0 && !control().failure()) {
    control().fail(protocol::GroupFailure::Cause::left, std::countr_zero(left));
  }
  check();
}

template <class Call>
auto Membership::with_daemon(const Call& call) {
  try {
    return call();
  } catch (const NotFound&) {
    check_complete();
    fail<PeerLost>("the daemon that knew group {} has ended; form a new group", quote(name_));
  }
}

os::MappedFile Membership::reserve(std::vector<Region> regions,
                                   const std::function<void()>& allocate) {
  return with_daemon([&] {
    return reserve_and_allocate(client_, std::move(regions), allocate, deadline_.left());
  });
}

void Membership::offer(const protocol::Offered& offered, std::span<const os::Fd> segments) {
  const protocol::Offer request{name_, id_, rank_, offered};
  with_daemon([&] { return client_.call(request, os::numbers(segments), deadline_.left()); });
}

void Membership::withdraw() {
  try {
    client_.call(protocol::Offer{name_, id_, rank_}, {}, deadline_.left());
  } catch (const NotFound&) {
    // A rank has left since, and the daemon has let go of every offer.
  }
}

Response<protocol::Collect> Membership::collect(int rank) {
  const protocol::Collect request{name_, id_, rank};
  return with_daemon([&] { return client_.call(request, {}, deadline_.left()); });
}

void Membership::leave() noexcept {
  if (!liveness_pipe_) return;
  control().left.set_bits(protocol::only(rank_));
  control().release(rank_);
  control().bell.wake_all();
  watchdog_.reset();
  liveness_pipe_.reset();
  lease_ = {};
  client_.close();
}

}  // namespace tensorshm::group
