#include "daemon/groups/group.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm::daemon {

Group::Group(Context& context, std::string name, const Saved& saved, os::SharedFd control,
             const std::function<void()>& on_change)
    : state_(context.state),
      name_(std::move(name)),
      saved_(saved),
      control_fd_(std::move(control)),
      control_memory_(*control_fd_, sizeof(protocol::GroupControl)),
      control_charge_(context.account.charge({.overhead_bytes = control_fd_->size_bytes()})),
      roster_(context.events, context.state, saved.id,
              [on_change](auto /*rank*/) { on_change(); }) {
  update_control();
}

void Group::commit() {
  state_.put(name_, saved_, {control_fd_});
  state_.commit();
}

void Group::update_control() {
  protocol::Ranks joined = 0;
  for (const Rank& rank : roster_.members()) {
    joined |= protocol::only(rank.number);
    control().pids[rank.number].store(rank.process.pid);
  }
  control().joined.store(joined);
  control().bell.wake_all();
}

void Group::join(const protocol::JoinGroup& request, os::Fd liveness_pipe,
                 const protocol::HolderRecord& process) {
  if (request.size != saved_.size) {
    fail<Conflict>("group {} has size {}, not {}; give every rank the same, or use another name",
                   quote(name_), saved_.size, request.size);
  }
  if (request.kind != saved_.kind) {
    fail<Conflict>("group {} is on {}, not {}; give every rank the same kind of device",
                   quote(name_), to_string(Device{saved_.kind, Device::current}),
                   to_string(Device{request.kind, Device::current}));
  }
  if (roster_.joined_by(request.member) != nullptr) return;
  if (const Rank* taken = roster_.find(request.rank)) {
    fail<Conflict>("process {} is rank {} of group {} already; give each process a rank of its own",
                   taken->process.pid, request.rank, quote(name_));
  }
  roster_.admit({request.rank, request.member, convert<ProcessRecord>(process)},
                std::move(liveness_pipe));
  commit();
  update_control();
}

void Group::offer(const protocol::Offer& request, std::vector<os::Fd> fds) {
  Rank* rank = roster_.find(request.rank);
  const auto& offered = request.offered;
  if (rank == nullptr || (offered && offered->region.segment_bytes == 0) ||
      fds.size() != (offered ? offered->region.segment_count() : 0)) {
    fail<FormatError>("an offer lacks its rank or its descriptors");
  }
  rank->offer.reset();
  if (offered) {
    rank->offer = {convert<RegionRecord>(offered->region), offered->process, offered->description};
  }
  rank->other_fds.clear();
  for (os::Fd& fd : fds) rank->other_fds.push_back(os::share(std::move(fd)));
  roster_.save(*rank);
  commit();
}

protocol::Offered Group::collect(std::int32_t number, std::vector<os::SharedFd>& fds) {
  const Rank* rank = roster_.find(number);
  if (rank == nullptr || !rank->offer) {
    fail<NotFound>("rank {} of group {} offers no buffer", number, quote(name_));
  }
  fds = rank->other_fds;
  return {convert<Region>(rank->offer->region), rank->offer->process, rank->offer->description};
}

bool Group::settle() {
  std::vector<std::int32_t> ended;
  for (const Rank& rank : roster_.members()) {
    if (rank.has_ended()) ended.push_back(rank.number);
  }
  if (std::cmp_equal(roster_.size(), saved_.size)) {
    const protocol::Ranks left = control().left.load();
    for (const std::int32_t number : ended) {
      if ((left & protocol::only(number)) == 0)
        control().fail(protocol::GroupFailure::Cause::died, number);
    }
    return left == 0 && !control().failure();
  }
  // Until all have met, another process may take the place of one that has gone.
  for (const std::int32_t number : ended) roster_.erase(number);
  if (!ended.empty()) {
    state_.commit();
    update_control();
  }
  return roster_.size() != 0 && !control().failure();
}

void Group::dissolve() {
  roster_.clear();
  state_.erase<Saved>(name_);
  state_.commit();
}

protocol::GroupReport Group::report() const {
  protocol::GroupReport report{name_, saved_.size, saved_.kind};
  for (const Rank& rank : roster_.members()) {
    const std::uint64_t steps = std::atomic_ref(control().ranks[rank.number].step).load();
    report.ranks.push_back({rank.number, convert<protocol::HolderRecord>(rank.process), steps});
  }
  return report;
}

}  // namespace tensorshm::daemon
