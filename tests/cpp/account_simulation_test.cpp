// Drives the daemon's account through random drafts, versions, slices, rings, deaths and failovers,
// against a model of what is held.

#include <gtest/gtest.h>

#include <random>

#include "daemon/channels/channel.hpp"
#include "os/lease.hpp"
#include "server_parts.hpp"

namespace tensorshm::test {
namespace {

class AccountSimulation {
 public:
  explicit AccountSimulation(unsigned seed) : random_(seed) {
    fail_over();
    channel_.emplace(server_->context, "ring", daemon::ChannelRecord{.id = fresh_id()},
                     os::share(os::make_memfd("control", control_bytes)), [] {});
    sender_ = channel_->join({.name = "ring"}, std::move(liveness_pipe_.watched), {});
  }

  void step() {
    const std::string name(1, static_cast<char>('a' + random_() % 3));
    switch (random_() % 12) {
      case 0:
        return create_draft();
      case 1:
        return commit_draft(name);
      case 2:
        return publish(name, fresh_id(), fresh_region());
      case 3:
        return publish_slice(name);
      case 4:
        return remove(name);
      case 5:
        return open_version();
      case 6:
        return replace_ring();
      case 7:
        return open_ring();
      case 8:
        return fail_over();
      default:
        return let_go();
    }
  }

  void compare() {
    for (const auto& device : server_->context.account.usage().devices) {
      ASSERT_EQ(device.used_bytes, held_bytes(device.kind));
      ASSERT_LE(device.used_bytes, limit_bytes);
    }
  }

  int refusals = 0;

 private:
  static constexpr std::uint64_t limit_bytes = 6 << 20;
  static constexpr std::uint64_t control_bytes = sizeof(protocol::ChannelControl);

  /// A draft, a version or a ring. It is held while the model has a pointer to it.
  struct Thing {
    Region region;
    std::uint64_t overhead_bytes = 0;
    std::string name{};
    Id id{};
    std::shared_ptr<Thing> lender{};
    bool is_draft = false;
  };
  struct Holder {
    std::shared_ptr<Thing> thing;
    std::vector<os::SharedFd> fds;
  };

  Id fresh_id() { return std::bit_cast<Id>(std::array<std::uint64_t, 2>{++ids_, 1}); }
  Region fresh_region() {
    const std::uint64_t bytes = (1 + random_() % 8) << 18;
    const DeviceKind kind = random_() % 2 == 0 ? DeviceKind::cpu : DeviceKind::cuda;
    return {.id = fresh_id(), .kind = kind, .bytes = bytes, .segment_bytes = bytes};
  }
  std::shared_ptr<Thing> track(Thing thing) {
    auto tracked = std::make_shared<Thing>(std::move(thing));
    things_.push_back(tracked);
    return tracked;
  }

  std::uint64_t held_bytes(DeviceKind kind) const {
    std::map<Id, std::uint64_t> regions;
    std::uint64_t overhead = control_bytes;
    for (const auto& weak : things_) {
      const std::shared_ptr<Thing> thing = weak.lock();
      if (thing && thing->region.kind == kind) regions[thing->region.id] = thing->region.bytes;
      if (thing) overhead += thing->overhead_bytes;
    }
    const std::uint64_t free = daemon::MemoryAccount::free_overhead_bytes;
    std::uint64_t bytes = kind == DeviceKind::cpu ? std::max(overhead, free) - free : 0;
    for (const auto& [id, size] : regions) bytes += size;
    return bytes;
  }

  /// `request` adds a thing that the model has already, and is to be refused just if it must be.
  template <class Request>
  bool is_granted(const Request& request) {
    const bool fits =
        std::max(held_bytes(DeviceKind::cpu), held_bytes(DeviceKind::cuda)) <= limit_bytes;
    try {
      request();
      EXPECT_TRUE(fits);
      return true;
    } catch (const OutOfMemory&) {
      EXPECT_FALSE(fits);
      ++refusals;
      return false;
    }
  }

  void fail_over() {
    channel_.reset();
    server_.emplace(kept_, std::vector<daemon::Limit>{{DeviceKind::cpu, Id{}, limit_bytes},
                                                      {DeviceKind::cuda, {}, limit_bytes}});
    server_->state.set_mirror([this](const auto& changes, const auto&, auto) {
      daemon::ReplicatedState::apply(changes, kept_);
    });
    server_->state.for_each<daemon::ChannelRecord>(
        [&](const auto& name, auto saved, const auto& fds) {
          channel_.emplace(server_->context, name, saved, fds[0], [] {});
        });
  }

  void create_draft() {
    const auto draft = track({.region = fresh_region(), .id = fresh_id(), .is_draft = true});
    const os::SharedFd witness = os::share(os::make_sealed_memfd("witness", "w"));
    const os::SharedFd lease = os::share(os::take_lease(*witness, 0));
    if (!is_granted([&] { server_->context.account.check_room({{draft->region}}); })) return;
    server_->context.reservations.add(draft->id, {{draft->region}}, witness);
    server_->state.commit();
    holders_.push_back({draft, {lease}});
  }

  void commit_draft(const std::string& name) {
    const auto draft = std::ranges::find_if(holders_, [](auto& it) { return it.thing->is_draft; });
    if (draft == holders_.end()) return;
    const Id id = draft->thing->id;
    publish(name, id, draft->thing->region);
    // The lease stays, and must no longer count.
    if (current_[name] && current_[name]->id == id) draft->thing = track({});
  }

  void publish_slice(const std::string& name) {
    const std::shared_ptr<Thing> source = current_["a"];
    if (source && !source->lender) publish(name, fresh_id(), source->region, source);
  }

  void publish(const std::string& name, const Id& id, const Region& region,
               const std::shared_ptr<Thing>& lender = nullptr) {
    protocol::Publish request{{{}, ++ids_}, name, id, 0, {{region.id, lender ? 0U : 1U}}};
    Manifest manifest;
    manifest.summary.regions = {region};
    manifest.summary.metadata["padding"].resize(random_() % 600'000);
    std::vector<os::Fd> fds;
    if (lender) {
      request.sources = {{lender->name, lender->id}};
      request.lenders = manifest.summary.lenders = {lender->id};
    } else {
      fds.push_back(os::make_memfd("segment", 1));
    }
    fds.push_back(os::make_sealed_memfd("manifest", manifest.encode()));
    const auto version = track({region, fds.back().allocated_bytes(), name, id, lender});
    const auto apply = [&] {
      auto prepared = server_->versions.prepare(request, server_->catalog.resolve(request.sources),
                                                std::move(fds));
      const daemon::Catalog::Outcome outcome = server_->catalog.apply(request);
      server_->versions.add(daemon::VersionKey::of(name, outcome.result), std::move(prepared));
      server_->context.reservations.end(id);
      commit(outcome);
    };
    if (is_granted(apply)) current_[name] = version;
  }

  void remove(const std::string& name) {
    if (std::exchange(current_[name], nullptr))
      commit(server_->catalog.apply(protocol::Remove{{{}, ++ids_}, name}));
  }

  void commit(const daemon::Catalog::Outcome& outcome) {
    auto retired =
        outcome.retired ? server_->versions.retire(*outcome.retired) : daemon::RetiredFds{};
    server_->state.commit();
    server_->context.closer.close(std::move(retired));
  }

  /// Any version that is held, current or not.
  void open_version() {
    std::erase_if(things_, [](const auto& weak) { return weak.expired(); });
    const auto version = things_.empty() ? nullptr : things_[random_() % things_.size()].lock();
    if (!version || version->name.empty()) return;
    const auto key = server_->versions.find(version->name, version->id);
    if (!key) FAIL() << "the daemon has forgotten a version that is held";
    holders_.push_back({version, server_->versions.open(*key, {fresh_id(), {}})});
    server_->state.commit();
    EXPECT_EQ(holders_.back().fds.size(), version->lender ? 3 : 2);
  }

  void replace_ring() {
    const protocol::RingInfo info{fresh_id(), sender_, false, 1, 1, 1, 0, fresh_region()};
    std::vector<os::Fd> fds;
    fds.push_back(os::make_memfd("ring", protocol::Ring::size_bytes(1)));
    fds.push_back(os::make_memfd("segment", 1));
    auto memory = std::make_unique<os::SharedMemory>(fds[0], protocol::Ring::size_bytes(1));
    protocol::Ring(memory->bytes(), 1).header().retired.store(0);
    const auto ring = track({info.region, fds[0].allocated_bytes()});
    if (!is_granted([&] { channel_->add_ring(info, std::move(fds)); })) return;
    if (ring_memory_) protocol::Ring(ring_memory_->bytes(), 1).header().retired.store(1);
    channel_->settle();
    ring_memory_ = std::move(memory);
    ring_ = ring;
  }

  void open_ring() {
    if (ring_) channel_->next_ring(0, holders_.emplace_back(Holder{ring_, {}}).fds);
  }

  void let_go() {
    if (holders_.empty()) return;
    std::swap(holders_[random_() % holders_.size()], holders_.back());
    holders_.pop_back();
  }

  std::mt19937 random_;
  std::uint64_t ids_ = 0;
  daemon::ReplicatedState::Records kept_;  // The standby's copy.
  std::optional<ServerParts> server_;
  std::optional<daemon::Channel> channel_;
  os::LivenessPipe liveness_pipe_;
  protocol::MemberId sender_ = 0;

  std::vector<std::weak_ptr<Thing>> things_;
  std::map<std::string, std::shared_ptr<Thing>> current_;
  std::vector<Holder> holders_;
  std::shared_ptr<Thing> ring_;
  std::unique_ptr<os::SharedMemory> ring_memory_;
};

}  // namespace

TEST(MemoryAccount, EqualsWhatIsHeldThroughRandomWorkDeathsAndFailovers) {
  int refusals = 0;
  for (unsigned seed = 0; seed < 10; ++seed) {
    AccountSimulation simulation(seed);
    for (int step = 0; step < 300; ++step) {
      simulation.step();
      if (step % 3 == 0) simulation.compare();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    refusals += simulation.refusals;
  }
  EXPECT_GT(refusals, 10);
}

}  // namespace tensorshm::test
