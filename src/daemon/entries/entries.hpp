#pragma once

#include "daemon/entries/evictor.hpp"
#include "daemon/failover/standby_link.hpp"
#include "daemon/members/roster.hpp"
#include "daemon/server/connections.hpp"
#include "daemon/server/context.hpp"

namespace tensorshm::daemon {

/// Answers the requests about entries, from the catalog and the version table. It also answers
/// Stat and Remove, which are about a name of any kind, and the requests about memory, for which
/// entries may give way.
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
  void place(Call& call, const protocol::Place& place);
  void list_tiers(Call& call, const protocol::ListTiers& list);
  // These are in room_requests.cpp.
  void room(Call& call, const protocol::Room& room);
  void reserve(Call& call, const protocol::Reserve& reserve);
  void park(Call& call, const protocol::Park& park);
  void usage(Call& call, const protocol::Usage& usage);
  void give_way(const Footprint& wanted, const std::string& kept_name = {});
  /// Commits, and calls any `reply` once the memory is free, unless the session has ended by then.
  void conclude(SessionId id, Tiers::Aftermath after, std::function<void(Session&)> reply);

  /// Gives `current` its count of opens.
  std::vector<os::SharedFd> open(Call& call, const std::string& name, protocol::Current& current,
                                 bool is_use);
  template <class Reply>
  void add_copy(Call& call, const protocol::Place& place);
  bool has_news(const protocol::Get& get);
  void on_owner(const Id& owner);

  Context& context_;
  Connections& connections_;
  StandbyLink& standby_;
  Catalog catalog_;
  VersionTable versions_;
  Tiers tiers_;
  Evictor evictor_;
  Roster<OwnerRecord> owners_;
};

}  // namespace tensorshm::daemon
