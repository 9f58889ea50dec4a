#include "daemon/group.hpp"

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm::daemon {

Group::Group(const Context& context, std::string name, const State& state, SharedFd board)
    : context_(context),
      name_(std::move(name)),
      state_(state),
      board_fd_(std::move(board)),
      board_memory_(*board_fd_, sizeof(protocol::Board)) {
  context.ledger.for_each<Joined>(
      key_of(), [this](const auto&, const Joined& joined, const auto& fds) { seat(joined, fds); });
  update_board();
}

std::string Group::key_of(std::optional<std::int32_t> rank) const {
  return fmt::format("rank/{:02x}/{}", fmt::join(state_.id, ""), rank ? std::to_string(*rank) : "");
}

Group::Rank& Group::seat(const Joined& joined, const std::vector<SharedFd>& fds) {
  const auto on_lifeline = [this] { context_.on_change(name_); };
  return ranks_.try_emplace(joined.rank, joined, fds, context_.events, on_lifeline).first->second;
}

void Group::commit(const Rank& rank) {
  context_.ledger.put(prefix + name_, state_, {board_fd_});
  context_.ledger.put<Joined>(key_of(rank.rank), rank, rank.fds);
  context_.ledger.commit();
}

void Group::update_board() {
  protocol::Ranks seated = 0;
  for (const auto& [number, rank] : ranks_) {
    seated |= protocol::only(number);
    board().pids[number].store(rank.process.pid);
  }
  board().seated.store(seated);
  board().bell.wake_all();
}

void Group::join(const protocol::JoinGroup& request, os::Fd lifeline,
                 const protocol::HolderRecord& process) {
  if (request.size != state_.size) {
    fail<Conflict>("group {} has size {}, not {}; give every rank the same, or use another name",
                   quote(name_), state_.size, request.size);
  }
  if (request.kind != state_.kind) {
    fail<Conflict>("group {} is on {}, not {}; give every rank the same kind of device",
                   quote(name_), to_string(Device{state_.kind, Device::current}),
                   to_string(Device{request.kind, Device::current}));
  }
  if (const auto taken = ranks_.find(request.rank); taken != ranks_.end()) {
    if (taken->second.member == request.member) return;
    fail<Conflict>("process {} is rank {} of group {} already; give each process a rank of its own",
                   taken->second.process.pid, request.rank, quote(name_));
  }
  os::make_nonblocking(lifeline);
  commit(seat({request.rank, request.member, process}, {share(std::move(lifeline))}));
  update_board();
}

void Group::offer(const protocol::Offer& request, std::vector<os::Fd> fds) {
  const auto found = ranks_.find(request.rank);
  const auto& offered = request.offered;
  if (found == ranks_.end() || (offered && offered->region.segment_bytes == 0) ||
      fds.size() != (offered ? offered->region.segment_count() : 0)) {
    fail<FormatError>("an offer lacks its rank or its descriptors");
  }
  Rank& rank = found->second;
  rank.offered = offered;
  rank.fds.resize(1);
  for (os::Fd& fd : fds) rank.fds.push_back(share(std::move(fd)));
  commit(rank);
}

protocol::Offered Group::collect(std::int32_t rank, std::vector<SharedFd>& fds) const {
  const auto found = ranks_.find(rank);
  if (found == ranks_.end() || !found->second.offered) {
    fail<NotFound>("rank {} of group {} offers no buffer", rank, quote(name_));
  }
  fds.assign(found->second.fds.begin() + 1, found->second.fds.end());
  return *found->second.offered;
}

bool Group::settle() {
  std::vector<std::int32_t> ended;
  for (const auto& [number, rank] : ranks_) {
    if (os::drain_lifeline(rank.lifeline.fd())) ended.push_back(number);
  }
  if (std::cmp_equal(ranks_.size(), state_.size)) {
    const protocol::Ranks left = board().left.load();
    for (const std::int32_t number : ended) {
      if ((left & protocol::only(number)) == 0) board().fail(protocol::Mishap::Cause::died, number);
    }
    return left == 0 && !board().mishap();
  }
  // Until all have met, another process may take the place of one that has gone.
  for (const std::int32_t number : ended) {
    ranks_.erase(number);
    context_.ledger.erase(key_of(number));
  }
  if (!ended.empty()) {
    context_.ledger.commit();
    update_board();
  }
  return !ranks_.empty() && !board().mishap();
}

void Group::dissolve() {
  for (const auto& [number, rank] : ranks_) context_.ledger.erase(key_of(number));
  context_.ledger.erase(prefix + name_);
  context_.ledger.commit();
}

protocol::GroupReport Group::report() const {
  protocol::GroupReport report{name_, state_.size, state_.kind};
  for (const auto& [number, rank] : ranks_) {
    const std::uint64_t steps = std::atomic_ref(board().posts[number].step).load();
    report.ranks.push_back({number, rank.process, steps});
  }
  return report;
}

}  // namespace tensorshm::daemon
