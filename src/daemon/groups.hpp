#pragma once

#include <map>
#include <string>

#include "daemon/group.hpp"
#include "daemon/session.hpp"

namespace tensorshm::daemon {

/// The groups by name.
class Groups {
 public:
  /// Goes on from what the ledger has.
  Groups(Events& events, Ledger& ledger);
  Groups(const Groups&) = delete;
  Groups& operator=(const Groups&) = delete;

  std::size_t size() const { return groups_.size(); }
  bool contains(const std::string& name) { return settle(name) != nullptr; }

  void join(Session& session, const protocol::JoinGroup& request, os::Fd lifeline);
  void offer(Session& session, const protocol::Offer& request, std::vector<os::Fd> fds);
  void collect(Session& session, const protocol::Collect& request);
  protocol::NextGroup::Reply next_group(const protocol::NextGroup& request);

  /// Fails the group, and frees its name.
  void remove(const std::string& name);

 private:
  /// Null if there is none, or it has ended.
  Group* settle(std::string name);

  Group::Context context_;
  std::map<std::string, Group> groups_;
};

}  // namespace tensorshm::daemon
