// The ring's logic alone, on plain memory: no daemon, no driver and no second process.

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <map>
#include <random>
#include <thread>

#include "channel/reader.hpp"
#include "channel/writer.hpp"
#include "os/memfd.hpp"

namespace tensorshm::test {
namespace {

using channel::RingReader;
using channel::RingWriter;
using protocol::MemberId;
using protocol::Presence;
using protocol::Role;

/// One mapping for all participants, so that ThreadSanitizer sees what they share.
struct Bench {
  static constexpr std::uint64_t capacity = 16;

  Bench(bool broadcast, DeviceKind kind, std::uint32_t depth)
      : control_memory(os::make_memfd("test", sizeof(protocol::ChannelControl)),
                       sizeof(protocol::ChannelControl)),
        ring_memory(os::make_memfd("test", protocol::Ring::size_bytes(depth)),
                    protocol::Ring::size_bytes(depth)),
        control(control_memory.as<protocol::ChannelControl>()),
        ring(ring_memory.bytes(), depth),
        info{.sender = join(Role::sender),
             .broadcast = broadcast,
             .depth = depth,
             .capacity_bytes = capacity,
             .alignment_bytes = 1,
             .region = {.kind = kind, .bytes = capacity}} {}

  MemberId join(Role role) {
    const MemberId member_id = protocol::max_members + control.members_used.load();
    control.admit({member_id, role, Presence::active}, 0);
    control.announce_change();
    return member_id;
  }

  /// Message n has size_of(n) cells, and each holds n.
  static std::uint64_t size_of(std::uint64_t number) { return number * 7 % 9; }
  std::span<std::uint64_t> cells(std::uint64_t at, std::uint64_t number) {
    return std::span(data).subspan(at, size_of(number));
  }
  bool is_intact(std::uint64_t at, std::uint64_t number) {
    return std::ranges::all_of(cells(at, number), [&](auto cell) { return cell == number; });
  }

  os::SharedMemory control_memory, ring_memory;
  protocol::ChannelControl& control;
  protocol::Ring ring;
  protocol::RingInfo info;
  std::array<std::uint64_t, capacity> data{};
};

/// A sender and three receivers whose GPUs run late, in an order that a seed decides. After the
/// chosen write to shared memory, its writer is killed, or stands still while the others go on.
class Simulation {
 public:
  static constexpr std::uint64_t messages = 14;

  Simulation(unsigned seed, bool kills)
      : random_(seed),
        kills_(kills),
        bench_(seed % 2 == 1, seed / 2 % 2 == 1 ? DeviceKind::cuda : DeviceKind::cpu, 1 + seed % 3),
        writer_(bench_.control, nullptr, bench_.ring, bench_.info) {
    actors_.push_back({bench_.info.sender});
    for (unsigned i = 0; i < 3; ++i) {
      const std::uint64_t keep_last = i < seed / 4 % 4 ? 1 + i : 0;
      const MemberId member_id =
          bench_.join(keep_last != 0 ? Role::lossy_receiver : Role::receiver);
      actors_.push_back({member_id, keep_last});
      actors_.back().reader.emplace(bench_.control, nullptr, bench_.ring, bench_.info, member_id,
                                    keep_last);
    }
  }

  /// False if the run had fewer writes than that.
  bool run(long stop_after_write) {
    current = this;
    writes_left_ = stop_after_write;
    os::after_shared_write = [] { current->after_write(); };
    int steps = 0;
    while (!std::ranges::all_of(actors_, &Actor::is_over) && ++steps < 20'000) step_any();
    os::after_shared_write = nullptr;
    EXPECT_LT(steps, 20'000) << "it hangs";
    check_outcome();
    return writes_left_ <= 0;
  }

 private:
  struct Killed {};
  struct Actor {
    MemberId member_id = 0;
    std::uint64_t keep_last = 0;
    std::optional<RingReader> reader{};
    std::vector<RingReader::Taken> held{};
    std::vector<std::uint64_t> received{};
    std::deque<std::function<void()>> gpu{};
    /// Where the messages lie that it has taken, until its GPU has released them; by sequence.
    std::map<std::uint64_t, std::uint64_t> writable{};
    bool busy = false, dead = false, finished = false, has_found = false;

    bool is_over() const { return gpu.empty() && (dead || (finished && held.empty())); }
  };

  bool chance(unsigned percent) { return random_() % 100 < percent; }
  bool on_gpu() const { return bench_.info.region.kind != DeviceKind::cpu; }
  void queue(Actor& actor, std::function<void()> work) const {
    on_gpu() ? actor.gpu.push_back(std::move(work)) : work();
  }

  void after_write() {
    if (!counting_ || --writes_left_ != 0) return;
    if (kills_) throw Killed();
    for (int i = 0; i < 200; ++i) step_any();
  }

  void step_any() {
    Actor& actor = actors_[random_() % actors_.size()];
    // A dead process's GPU goes on for a while.
    const bool gpu_steps = !actor.gpu.empty() && chance(actor.dead ? 5 : 50);
    counting_ = !gpu_steps;
    if (actor.dead && on_gpu() && !bench_.info.broadcast) {
      for (const auto& [sequence, at] : actor.writable)
        std::ranges::fill(bench_.cells(at, sequence), 999);
    }
    if (gpu_steps) {
      actor.gpu.front()();
      actor.gpu.pop_front();
    } else if (!actor.busy && !actor.dead) {
      try {
        actor.busy = true;
        actor.reader ? step_receiver(actor) : step_sender(actor);
        actor.busy = false;
      } catch (const Killed&) {
        actor.dead = true;
        bench_.control.set_presence(actor.member_id, Presence::dead);
      }
    }
  }

  void step_sender(Actor& self) {
    if (self.finished) return;
    if (sent_ == messages || writer_.poisoned()) {
      if (!writer_.all_ready()) return;
      bench_.control.set_presence(self.member_id, Presence::left);
      self.finished = true;
      return;
    }
    const std::uint64_t size = Bench::size_of(sent_);
    const auto allocation = writer_.try_reserve({size, size, 64});
    if (!allocation) return;
    const bool abandons = chance(15);
    queue(self, [=, this, number = sent_] {
      std::ranges::fill(bench_.cells(allocation->data_at, number), abandons ? 999 : number);
    });
    queue(self,
          [=, this] { bench_.ring.slot(allocation->slot).ready.store(allocation->generation); });
    if (abandons) return writer_.abandon(*allocation);
    EXPECT_EQ(writer_.publish(*allocation, {.data_at = allocation->data_at}), sent_);
    ++sent_;
  }

  void step_receiver(Actor& self) {
    if (!self.held.empty() && chance(50)) return drop_one(self);
    if (self.finished) return;
    // Others run between looking and taking too.
    if (!std::exchange(self.has_found, false)) {
      self.reader->refresh(bench_.control.has_lossless_receiver());
      const RingReader::Look look = self.reader->look();
      self.finished = look == RingReader::Look::finished;
      self.has_found = look == RingReader::Look::message;
      return;
    }
    if (const auto taken = self.reader->take()) {
      const std::uint64_t next = self.received.empty() ? 0 : self.received.back() + 1;
      EXPECT_GE(taken->sequence, next);
      EXPECT_TRUE(!bench_.info.broadcast || taken->sequence == next + taken->dropped);
      EXPECT_TRUE(self.keep_last != 0 || taken->dropped == 0);
      EXPECT_TRUE(
          bench_.is_intact(bench_.ring.slot(taken->slot).envelope.data_at, taken->sequence));
      self.received.push_back(taken->sequence);
      self.held.push_back(*taken);
      self.writable[taken->sequence] = bench_.ring.slot(taken->slot).envelope.data_at;
    }
  }

  void drop_one(Actor& self) {
    std::swap(self.held[random_() % self.held.size()], self.held.back());
    const RingReader::Taken taken = self.held.back();
    self.held.pop_back();
    queue(self, [this, &self, taken, at = bench_.ring.slot(taken.slot).envelope.data_at] {
      EXPECT_TRUE(self.dead || bench_.is_intact(at, taken.sequence)) << "it was reused too soon";
      if (!bench_.info.broadcast) std::ranges::fill(bench_.cells(at, taken.sequence), 999);
    });
    queue(self, [this, &self, taken] {
      self.writable.erase(taken.sequence);
      bench_.ring.released(self.member_id, taken.slot).announce(taken.generation);
    });
  }

  void check_outcome() {
    const bool sender_died = actors_[0].dead;
    const bool anybody_died = std::ranges::any_of(actors_, &Actor::dead);
    EXPECT_TRUE(sent_ == messages || sender_died || (writer_.poisoned() && anybody_died));
    std::map<std::uint64_t, int> deliveries;
    bool has_lossless = false;
    for (const Actor& actor : actors_) {
      if (!actor.reader) continue;
      for (const std::uint64_t sequence : actor.received) ++deliveries[sequence];
      has_lossless |= actor.keep_last == 0 && !actor.dead;
      if (bench_.info.broadcast && actor.keep_last == 0 && !actor.dead && !sender_died) {
        EXPECT_EQ(actor.received.size(), sent_);
      }
    }
    if (!bench_.info.broadcast) {
      for (const auto& [sequence, count] : deliveries) EXPECT_EQ(count, 1) << sequence;
      // A killed receiver may have claimed one without living to record it.
      if (has_lossless && !sender_died) {
        EXPECT_GE(deliveries.size() + (anybody_died ? 1 : 0), sent_);
      }
    }
    if (sender_died || writer_.poisoned()) return;
    EXPECT_TRUE(writer_.try_reserve({Bench::capacity, Bench::capacity, 64}) || writer_.poisoned())
        << "space has leaked: " << writer_.describe_usage();
  }

  static inline Simulation* current = nullptr;
  std::mt19937 random_;
  bool kills_;
  Bench bench_;
  RingWriter writer_;
  std::deque<Actor> actors_;
  std::uint64_t sent_ = 0;
  long writes_left_ = 0;
  bool counting_ = false;
};

void send_all(Bench& bench, std::uint64_t count) {
  RingWriter writer(bench.control, nullptr, bench.ring, bench.info);
  for (std::uint64_t number = 0; number < count; ++number) {
    const std::uint64_t size = Bench::size_of(number);
    std::optional<RingWriter::Allocation> allocation;
    const auto look = [&] {
      allocation = writer.try_reserve({size, size, 64});
      return allocation ? os::Progress::done : os::Progress::idle;
    };
    ASSERT_TRUE(os::wait_at(bench.control.space, os::Deadline(Seconds(60)), look, [] {}));
    std::ranges::fill(bench.cells(allocation->data_at, number), number);
    bench.ring.slot(allocation->slot).ready.store(allocation->generation);
    writer.publish(*allocation, {.data_at = allocation->data_at});
  }
  bench.control.set_presence(bench.info.sender, Presence::left);
}

std::uint64_t receive_all(Bench& bench, MemberId self, std::uint64_t keep_last) {
  RingReader reader(bench.control, nullptr, bench.ring, bench.info, self, keep_last);
  for (std::uint64_t count = 0;;) {
    RingReader::Look found{};
    const auto look = [&] {
      reader.refresh(bench.control.has_lossless_receiver());
      found = reader.look();
      const bool waits = found == RingReader::Look::nothing || found == RingReader::Look::pending;
      return waits ? os::Progress::idle : os::Progress::done;
    };
    EXPECT_TRUE(os::wait_at(bench.control.arrivals, os::Deadline(Seconds(60)), look, [] {}));
    if (found != RingReader::Look::message) return count;
    const auto taken = reader.take();
    if (!taken) continue;
    const std::uint64_t at = bench.ring.slot(taken->slot).envelope.data_at;
    EXPECT_TRUE(bench.is_intact(at, taken->sequence));
    if (!bench.info.broadcast) std::ranges::fill(bench.cells(at, taken->sequence), 999);
    bench.ring.released(self, taken->slot).announce(taken->generation);
    bench.control.space.ring();
    ++count;
  }
}

}  // namespace

TEST(Ring, AParticipantCanStopOrDieAfterAnyOfItsWrites) {
  for (unsigned seed = 0; seed < 32; ++seed) {
    for (const bool kills : {false, true}) {
      long write = 1;
      while (Simulation(seed, kills).run(write) && !HasFailure()) ++write;
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", kills " << kills << ", write " << write;
      EXPECT_GT(write, 100);
    }
  }
}

TEST(Ring, ThreadsPassMessagesWithNoRace) {
  constexpr std::uint64_t count = 10'000;
  for (const bool broadcast : {false, true}) {
    Bench bench(broadcast, DeviceKind::cpu, 4);
    std::array<std::uint64_t, 3> received{};
    std::vector<std::jthread> threads;
    for (std::size_t i = 0; i < received.size(); ++i) {
      const MemberId member_id = bench.join(i == 2 ? Role::lossy_receiver : Role::receiver);
      threads.emplace_back(
          [&, i, member_id] { received[i] = receive_all(bench, member_id, i / 2); });
    }
    send_all(bench, count);
    threads.clear();
    EXPECT_EQ(received[0] + received[1] + (broadcast ? 0 : received[2]),
              count * (broadcast ? 2 : 1));
  }
}

TEST(Ring, APatientSenderLeavesTheNewestMessageToALossyReceiverThatItWoke) {
  Bench bench(true, DeviceKind::cpu, 1);
  bench.join(Role::lossy_receiver);
  RingWriter writer(bench.control, nullptr, bench.ring, bench.info);
  const auto send = [&](bool patient) {
    const auto allocation = writer.try_reserve({}, patient);
    if (!allocation) return false;
    bench.ring.slot(allocation->slot).ready.store(allocation->generation);
    writer.publish(*allocation, {});
    return true;
  };
  bench.control.arrivals.arm();
  EXPECT_TRUE(send(true));
  EXPECT_FALSE(send(true));
  EXPECT_TRUE(send(false));
  EXPECT_TRUE(send(true));  // It did not come, so nobody waits for it again.
}

TEST(Ring, AQueuesOldestMessageStaysFindableWhileALossyReceiverOvertakesIt) {
  Bench bench(false, DeviceKind::cpu, 3);
  const MemberId quick = bench.join(Role::lossy_receiver);
  RingReader lossy(bench.control, nullptr, bench.ring, bench.info, quick, 1);
  RingReader lossless(bench.control, nullptr, bench.ring, bench.info, bench.join(Role::receiver),
                      0);
  lossy.refresh(true);
  RingWriter writer(bench.control, nullptr, bench.ring, bench.info);
  for (int sent = 0; sent < 100; ++sent) {
    const auto allocation = writer.try_reserve({});
    if (!allocation) break;
    bench.ring.slot(allocation->slot).ready.store(allocation->generation);
    writer.publish(*allocation, {});
    if (sent == 0 || lossy.look() != RingReader::Look::message) continue;
    const RingReader::Taken taken = lossy.take().value();
    bench.ring.released(quick, taken.slot).store(taken.generation);
  }
  EXPECT_GT(writer.next_sequence(), 3);
  ASSERT_EQ(lossless.look(), RingReader::Look::message);
  EXPECT_EQ(lossless.take().value().sequence, 0);
}

TEST(Ring, SpaceJoinsWhatIsGivenBackInAnyOrder) {
  channel::Space space(1000);
  std::mt19937 random(1);
  std::map<std::uint64_t, std::uint64_t> taken;
  for (int step = 0; step < 5000 || !taken.empty(); ++step) {
    const std::uint64_t bytes = 1 + random() % 90;
    const auto at = step < 5000 && random() % 2 == 0 ? space.take(bytes) : std::nullopt;
    if (at) {
      const auto next = taken.lower_bound(*at);
      ASSERT_LE(*at + bytes, next == taken.end() ? 1000 : next->first);
      ASSERT_TRUE(next == taken.begin() || std::prev(next)->first + std::prev(next)->second <= *at);
      taken[*at] = bytes;
    } else if (!taken.empty()) {
      const auto old = taken.extract(std::next(taken.begin(), random() % taken.size()));
      space.give_back(old.key(), old.mapped());
    }
  }
  EXPECT_EQ(space.take(1000), 0);
}

}  // namespace tensorshm::test
