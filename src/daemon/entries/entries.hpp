#pragma once

#include "daemon/entries/catalog.hpp"
#include "daemon/entries/version_table.hpp"
#include "daemon/failover/standby_link.hpp"
#include "daemon/members/roster.hpp"
#include "daemon/server/connections.hpp"
#include "daemon/server/context.hpp"

namespace tensorshm::daemon {

/// Answers the requests about entries, from the catalog and the version table. It also answers
/// Stat and Remove, which are about a name of any kind.
class Entries final : public NameOwner {
 public:
  Entries(Context& context, Connections& connections, StandbyLink& standby);

  std::size_t size() const override { return catalog_.entries().size(); }
  bool contains(const std::string& name) override { return catalog_.entries().contains(name); }
  std::uint64_t nbytes() const;

 private:
  void stat(Call& call, const protocol::Stat& stat);
  void get(Call& call, const protocol::Get& get);
  void get_held(Call& call, const protocol::GetHeld& get);
  void wait(Call& call, const protocol::Wait& wait);
  void publish(Call& call, const protocol::Publish& publish);
  void remove(Call& call, const protocol::Remove& remove);
  void claim(Call& call, const protocol::Claim& claim);
  void list(Call& call, const protocol::List& list);

  bool has_news(const protocol::Get& get);
  void commit_and_free(const std::vector<VersionKey>& retired, std::function<void()> done);
  void answer(SessionId id, const Catalog::Outcome& outcome, std::vector<os::SharedFd> fds,
              bool once_freed);
  void on_owner(const Id& owner);

  Context& context_;
  Connections& connections_;
  StandbyLink& standby_;
  Catalog catalog_;
  VersionTable versions_;
  Roster<OwnerRecord> owners_;
};

}  // namespace tensorshm::daemon
