#include "daemon/groups.hpp"

#include "core/limits.hpp"
#include "daemon/registry.hpp"
#include "os/process.hpp"

namespace tensorshm::daemon {

Groups::Groups(Events& events, Ledger& ledger)
    : context_{events, ledger, [this](std::string name) { settle(std::move(name)); }} {
  ledger.for_each<Group::State>(Group::prefix,
                                [this](const auto& name, const auto& state, const auto& fds) {
                                  groups_.try_emplace(name, context_, name, state, fds.at(0));
                                });
}

Group* Groups::settle(std::string name) {  // NOLINT(performance-*): it may outlive its group.
  const auto found = groups_.find(name);
  if (found == groups_.end()) return nullptr;
  if (found->second.settle()) return &found->second;
  found->second.dissolve();
  groups_.erase(found);
  return nullptr;
}

void Groups::join(Session& session, const protocol::JoinGroup& request, os::Fd lifeline) {
  check_layout("group", request.layout, protocol::group_layout);
  const std::string& name = request.name;
  check_name(name);
  check_rank(request.rank, request.size);
  Group* group = settle(name);
  if (group == nullptr) {
    SharedFd board = share(os::make_memfd("tensorshm-board", sizeof(protocol::Board)));
    const Group::State state{os::random_id(), request.size, request.kind};
    group = &groups_.try_emplace(name, context_, name, state, std::move(board)).first->second;
  }
  try {
    group->join(request, std::move(lifeline), session.peer().shown);
  } catch (const Error&) {
    settle(name);
    throw;
  }
  session.reply(group->id(), {group->board_fd()});
}

void Groups::offer(Session& session, const protocol::Offer& request, std::vector<os::Fd> fds) {
  find_named(groups_, "group", request.name, request.group).offer(request, std::move(fds));
  session.reply(protocol::Nothing{});
}

void Groups::collect(Session& session, const protocol::Collect& request) {
  std::vector<SharedFd> fds;
  const protocol::Offered offered =
      find_named(groups_, "group", request.name, request.group).collect(request.rank, fds);
  session.reply(offered, fds);
}

protocol::NextGroup::Reply Groups::next_group(const protocol::NextGroup& request) {
  return next_report(groups_, request, [this](const auto& name) { return settle(name); });
}

void Groups::remove(const std::string& name) {
  if (Group* group = settle(name)) group->remove();
  settle(name);
}

}  // namespace tensorshm::daemon
