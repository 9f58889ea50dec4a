// Drives the daemon's evictor with clients that publish, open, wake, copy victims and die, through
// failovers, on a clock of its own. Each copy's one segment holds a number in place of tensors.

#include <gtest/gtest.h>

#include <random>

#include "os/lease.hpp"
#include "os/memfd.hpp"
#include "server_parts.hpp"

namespace tensorshm::test {
namespace {

using namespace std::chrono_literals;

class EvictionSimulation {
 public:
  /// With `only_opens`, six entries are all there is, and clients wait for as long as it takes.
  EvictionSimulation(unsigned seed, bool only_opens) : random_(seed), only_opens_(only_opens) {
    fail_over();
    for (Client& client : clients_) client.process = fresh_id();
    for (char name = 'a'; only_opens && name < 'g'; ++name) {
      start_put(clients_[0], {name});
      while (clients_[0].next) advance(clients_[0]);
    }
  }

  void step() {
    now_ += 1ms * (random_() % 20);
    Client& client = clients_[random_() % clients_.size()];
    const std::string name(1, static_cast<char>('a' + random_() % 6));
    if (random_() % 60 == 0) fail_over();
    if (!only_opens_ && random_() % 50 == 0) client = {fresh_id()};  // It is killed.
    if (client.next) return advance(client);
    if (!client.held.empty() && (only_opens_ || random_() % 2 == 0)) return client.held.clear();
    switch (only_opens_ ? 0 : random_() % 10) {
      case 1:
      case 2:
      case 3:
        return start_put(client, name);
      case 4:
        return park_or_remove(name);
      default:
        return start(client, {.id = fresh_id(), .purpose = Purpose::wake, .name = name});
    }
  }

  void check_limits() {
    for (const auto& device : server_->context.account.usage().devices)
      ASSERT_LE(device.used_bytes, device.kind == DeviceKind::cpu ? host_limit() : gpu_limit);
  }

  /// Nobody makes a new call, and whoever is not in one lets go.
  void check_that_every_call_ends() {
    for (int round = 0; round < 1000; ++round, now_ += 20ms) {
      for (Client& client : clients_) client.next ? advance(client) : client.held.clear();
    }
    EXPECT_TRUE(std::ranges::none_of(clients_, [](const Client& it) { return bool(it.next); }));
  }

  void check_that_nothing_stays() {
    clients_ = {};
    while (!server_->catalog.entries().empty()) remove(server_->catalog.entries().begin()->first);
    for (const auto& device : server_->context.account.usage().devices)
      EXPECT_EQ(device.used_bytes, 0);
    EXPECT_TRUE(server_->versions.all().empty());
    EXPECT_TRUE(server_->context.reservations.all().empty());
  }

  std::map<std::string, int> seen;
  os::Clock::duration longest_wait{};

 private:
  using Purpose = protocol::Reserve::Purpose;
  using Step = protocol::Reserve::Step;
  using Placing = protocol::Placing;
  using Fds = std::vector<os::SharedFd>;
  static constexpr std::uint64_t unit = 2 << 20;
  static constexpr std::uint64_t gpu_limit = 4 * unit;
  std::uint64_t host_limit() const { return (only_opens_ ? 12 : 5) * unit; }

  struct Client {
    Id process{};
    std::function<void()> next{};  ///< The rest of its call.
    Fds held{};
    std::map<Id, Fds> witnesses{};
    os::Clock::time_point asked_at{};
  };
  struct Version {
    std::uint64_t number = 0;
    bool evictable = false;
    bool writable = false;
    DeviceKind home = DeviceKind::cpu;
  };
  /// What one step of the evictor may change.
  struct Place {
    DeviceKind device = DeviceKind::cpu;
    bool has_spare = false;
    bool is_held = false;
    bool operator==(const Place&) const = default;
  };

  Id fresh_id() { return std::bit_cast<Id>(std::array<std::uint64_t, 2>{++ids_ << 3, 1}); }
  static Region region_for(const Id& id, DeviceKind kind, std::uint64_t bytes) {
    return {ManifestSummary{.id = id}.own_region_id(0), kind, {}, bytes, bytes};
  }
  static void advance(Client& client) {
    std::exchange(client.next, {})();
    if (!client.next) client.witnesses.clear();
  }

  void fail_over() {
    server_.emplace(kept_, std::vector<daemon::Limit>{{DeviceKind::cpu, Id{}, host_limit()},
                                                      {DeviceKind::cuda, {}, gpu_limit}});
    server_->state.set_mirror([this](const auto& changes, const auto&, auto) {
      daemon::ReplicatedState::apply(changes, kept_);
    });
  }
  void commit(daemon::RetiredFds retired) {
    server_->state.commit();
    server_->context.closer.close(std::move(retired));
  }

  std::map<std::string, Place> places() {
    std::map<std::string, Place> all;
    for (const auto& [name, entry] : server_->catalog.entries()) {
      const auto& copy = server_->tiers.copy_of(name);
      const auto has_it = [&](const Client& client) {
        return std::ranges::count(client.held, copy.regions[0]->segments[0]) != 0;
      };
      all[name] = {copy.device().first, entry.tier.spare.has_value(),
                   std::ranges::any_of(clients_, has_it)};
    }
    return all;
  }

  void check_what_gave_way(const std::map<std::string, Place>& before, bool is_granted) {
    const auto after = places();
    EXPECT_TRUE(is_granted || before == after) << "a request evicts only when it gets its room";
    for (const auto& [name, was] : before) {
      const bool is_removed = !after.contains(name);
      if (!is_removed && after.at(name).device == was.device) {
        seen["dropped spares"] += was.has_spare && !after.at(name).has_spare ? 1 : 0;
        continue;
      }
      EXPECT_TRUE(versions_.at(name).evictable && !was.is_held) << name;
      EXPECT_EQ(was.device, is_removed ? DeviceKind::cpu : DeviceKind::cuda);
      ++seen[is_removed ? "removals" : "evictions"];
      if (is_removed) versions_.erase(name);
    }
  }

  /// Asks until it has room, and then goes on with `granted`.
  void ask(Client& client, protocol::Reserve request,
           const std::function<void(const daemon::Evictor::Decision&)>& granted) {
    Fds& witness = client.witnesses[request.id];
    if (witness.empty()) witness = {os::share(os::make_sealed_memfd("witness", "w"))};
    if (witness.size() == 1) witness.push_back(os::share(os::take_lease(*witness[0], 0)));
    const auto before = places();
    daemon::Evictor::Decision decision;
    try {
      decision = server_->evictor.decide(request, os::share(os::reopen(*witness[0])),
                                         client.process, now_);
    } catch (const Error& refusal) {
      EXPECT_FALSE(only_opens_) << refusal.what();
      ++seen["refusals"];
      return check_what_gave_way(before, false);
    }
    commit(std::move(decision.after.retired));
    check_what_gave_way(before, decision.step == Step::granted);
    request.free.emplace();
    const auto again = [=, this, &client] { ask(client, request, granted); };
    if (decision.step == Step::copy) return copy_victim(client, decision.carried.value(), again);
    if (decision.step != Step::again) return granted(decision);
    client.next = again;
  }

  /// A client's view of the current version.
  struct Opened {
    protocol::Current current;
    Fds fds;
    std::uint64_t number = 0;
  };
  Opened open(const Client& client, const std::string& name) {
    const daemon::VersionKey key = server_->tiers.key_of(name);
    Opened opened{server_->catalog.current(name),
                  server_->versions.open(key, {client.process, {}})};
    opened.current.opens = server_->versions.opens(key);
    opened.fds[1]->read_at(0, std::as_writable_bytes(std::span(&opened.number, 1)));
    EXPECT_EQ(opened.number, versions_.at(name).number) << name;
    server_->state.commit();
    return opened;
  }

  void copy_victim(Client& client, const std::string& name, const std::function<void()>& then) {
    const auto source = std::make_shared<Opened>(open(client, name));
    const Id id = fresh_id();
    const Region region =
        region_for(id, DeviceKind::cpu, server_->tiers.copy_of(name).layout[0].bytes);
    const auto copy = [=, this, &client] {
      seen["spares"] += publish_copy(name, id, region, *source, Placing::spare) ? 1 : 0;
      client.witnesses.erase(id);
      client.next = then;
    };
    client.next = [=, this, &client] {
      ask(client, {id, {region}, Purpose::spare},
          [=, &client](const auto&) { client.next = copy; });
    };
  }

  bool publish_copy(const std::string& name, const Id& id, const Region& region, Opened& source,
                    Placing placing) {
    source.fds.clear();
    if (server_->catalog.current(name).id != source.current.id) return false;
    const bool writable = versions_.at(name).writable;
    if (writable && server_->versions.opens(server_->tiers.key_of(name)) != source.current.opens)
      return false;
    return publish(
        {{.name = name, .id = id, .moved_from = source.current.id, .if_opens = 0}, placing}, region,
        {source.number, true, writable});
  }

  bool publish(protocol::Place request, const Region& region, const Version& version) {
    request.publish.request = {{}, ++ids_};
    request.publish.regions = {{region.id, 1}};
    Manifest manifest;
    manifest.summary = {
        .id = request.publish.id, .writable = version.writable, .regions = {region}};
    manifest.add("bytes", DType::uint8, Dims{static_cast<std::int64_t>(region.bytes)}, Dims{1}, 0);
    manifest.sort_keys();
    std::vector<os::Fd> fds;
    fds.push_back(os::make_memfd("segment", sizeof version.number));
    fds[0].write_at(0, std::as_bytes(std::span(&version.number, 1)));
    fds.push_back(os::make_sealed_memfd("manifest", manifest.encode()));
    try {
      const auto outcome = server_->tiers.place(
          request,
          server_->versions.prepare(request.publish, {}, std::move(fds), version.evictable));
      server_->context.reservations.end(request.publish.id);
      commit(server_->versions.retire(outcome.all_retired()));
      return true;
    } catch (const Conflict&) {
      return false;
    }
  }

  void start_put(Client& client, const std::string& name) {
    const Id id = fresh_id();
    const Version version{++ids_, only_opens_ || random_() % 8 != 0,
                          !only_opens_ && random_() % 5 == 0,
                          only_opens_ || random_() % 4 != 0 ? DeviceKind::cuda : DeviceKind::cpu};
    const Region region =
        region_for(id, version.home, (only_opens_ ? 2 : 1 + random_() % 3) * unit);
    const auto finish = [=, this] {
      const Placing placing = version.evictable ? Placing::evictable : Placing::plain;
      EXPECT_TRUE(publish({{.name = name, .id = id}, placing}, region, version));
      versions_[name] = version;
    };
    client.next = [=, this, &client] {
      ask(client, {id, {region}, version.evictable ? Purpose::evictable : Purpose::lasting},
          [=, &client](const auto&) { client.next = finish; });
    };
  }

  void start(Client& client, protocol::Reserve request) {
    if (only_opens_ || random_() % 2 == 0) request.timeout_milliseconds.reset();
    client.asked_at = now_;
    const auto granted = [=, this, &client](const daemon::Evictor::Decision& decision) {
      if (!versions_.contains(request.name)) return;
      if (decision.step == Step::open) return hold(client, request.name);
      const auto source = std::make_shared<Opened>(open(client, request.name));
      client.next = [=, this, &client, region = decision.regions.at(0)] {
        if (!publish_copy(request.name, request.id, region, *source, Placing::keeps_spare)) return;
        ++seen["wakes"];
        versions_.at(request.name).home = DeviceKind::cuda;  // Even if it was parked meanwhile.
        hold(client, request.name);
      };
    };
    client.next = [=, this, &client] { ask(client, request, granted); };
  }

  void hold(Client& client, const std::string& name) {
    Version& version = versions_.at(name);
    EXPECT_EQ(places().at(name).device, version.home);
    EXPECT_FALSE(version.writable && places().at(name).has_spare);
    const Opened opened = open(client, name);
    server_->versions.note_use(server_->tiers.key_of(name));
    if (version.writable)
      opened.fds[1]->write_at(0, std::as_bytes(std::span(&(version.number = ++ids_), 1)));
    client.held.insert(client.held.end(), opened.fds.begin(), opened.fds.end());
    longest_wait = std::max(longest_wait, now_ - client.asked_at);
  }

  void park_or_remove(const std::string& name) {
    if (!versions_.contains(name)) return;
    daemon::Tiers::Aftermath after;
    if (!server_->tiers.park(name, after)) return remove(name);
    commit(std::move(after.retired));
    versions_.at(name).home = DeviceKind::cpu;
    ++seen["parks"];
  }

  void remove(std::string name) {  // NOLINT(performance-unnecessary-value-param): it may be a key.
    const auto outcome = server_->catalog.apply(protocol::Remove{{{}, ++ids_}, name});
    commit(server_->versions.retire(outcome.all_retired()));
    versions_.erase(name);
  }

  std::mt19937 random_;
  bool only_opens_;
  std::uint64_t ids_ = 0;
  os::Clock::time_point now_;
  daemon::ReplicatedState::Records kept_;  // The standby's copy.
  std::optional<ServerParts> server_;
  std::array<Client, 4> clients_;
  std::map<std::string, Version> versions_;
};

}  // namespace

TEST(Eviction, TakesOnlyWhatItMayAndKeepsTheLimitsThroughDeathsAndFailovers) {
  std::map<std::string, int> seen;
  for (unsigned seed = 0; seed < 12; ++seed) {
    EvictionSimulation simulation(seed, false);
    for (int step = 0; step < 1500; ++step) {
      simulation.step();
      if (step % 3 == 0) simulation.check_limits();
      if (step % 100 == 99) simulation.check_that_every_call_ends();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    simulation.check_that_nothing_stays();
    for (const auto& [what, count] : simulation.seen) seen[what] += count;
  }
  for (const char* what :
       {"evictions", "removals", "dropped spares", "spares", "wakes", "parks", "refusals"})
    EXPECT_GT(seen[what], 5) << what;
}

TEST(Eviction, ServesEveryClientThatWaitsWithinAFewTurns) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    EvictionSimulation simulation(seed, true);
    for (int step = 0; step < 3000; ++step) {
      simulation.step();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    EXPECT_GT(simulation.seen["wakes"], 100);
    EXPECT_EQ(simulation.seen["removals"], 0);
    EXPECT_LT(simulation.longest_wait, 2s) << "seed " << seed;  // On the simulation's clock.
  }
}

}  // namespace tensorshm::test
