// How a receiver finds messages among many senders, on plain memory.

#include "channel/inbox.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <thread>

#include "channel/writer.hpp"
#include "os/memfd.hpp"

namespace tensorshm::test {
namespace {

/// A queue of empty messages. Each one's `data_at` is the number of its sender.
class Crowd {
 public:
  static constexpr std::uint32_t depth = 4;

  /// The last `released` senders know nothing of the tail.
  explicit Crowd(std::size_t senders, std::size_t released = 0)
      : memory_(os::make_memfd("test", sizeof(protocol::ChannelMemory)),
                sizeof(protocol::ChannelMemory)),
        shared_(memory_.as<protocol::ChannelMemory>()),
        receiver_(join(protocol::Role::receiver)),
        inbox_(shared_.control, &shared_.tail) {
    for (std::size_t i = 0; i < senders; ++i) {
      protocol::ChannelTail* tail = i + released < senders ? &shared_.tail : nullptr;
      Party& it = parties_.emplace_back(shared_.control, tail, join(protocol::Role::sender));
      inbox_.add(it.info.sender,
                 {{shared_.control, &shared_.tail, it.ring, it.info, receiver_, 0}, &it, &looks});
    }
    shared_.control.senders_joined.store(senders);
    EXPECT_FALSE(receive());
    looks = 0;
  }

  protocol::ChannelControl& control() { return shared_.control; }
  protocol::ChannelTail& tail() { return shared_.tail; }
  protocol::MemberId id_of(std::size_t sender) const { return parties_[sender].info.sender; }
  bool is_listed(std::size_t sender) const {
    return parties_[sender].ring.probe(0).state != protocol::Ring::Probe::State::absent;
  }
  bool has_rings() const { return !inbox_.empty(); }

  bool send(std::size_t sender) {
    Party& party = parties_[sender];
    const auto allocation = party.writer.try_reserve({});
    if (!allocation) return false;
    party.ring.slot(allocation->slot).ready.store(allocation->generation);
    party.writer.publish(*allocation, {.data_at = sender});
    return true;
  }

  std::optional<std::size_t> receive() {
    if (const auto changes = control().changes.load(); changes != changes_seen_) {
      changes_seen_ = changes;
      inbox_.refresh();
    }
    Source* source = inbox_.look().source;
    if (source == nullptr) return std::nullopt;
    const auto taken = source->own.take().value();
    const protocol::Ring& ring = source->party->ring;
    const std::size_t sender = ring.slot(taken.slot).envelope.data_at;
    ring.released(receiver_, taken.slot).announce(taken.generation);
    protocol::space_bell(control(), &tail(), ring, id_of(sender)).ring();
    return sender;
  }

  std::size_t looks = 0;

 private:
  struct Party {
    Party(protocol::ChannelControl& control, protocol::ChannelTail* tail, protocol::MemberId id)
        : memory(os::make_memfd("test", protocol::Ring::size_bytes(depth)),
                 protocol::Ring::size_bytes(depth)),
          ring(memory.bytes(), depth),
          info{.sender = id, .depth = depth, .alignment_bytes = 1},
          writer(control, tail, ring, info) {}

    os::SharedMemory memory;
    protocol::Ring ring;
    protocol::RingInfo info;
    channel::RingWriter writer;
  };

  struct Source {
    channel::RingReader& reader() {
      ++*looks;
      return own;
    }

    channel::RingReader own;
    Party* party;
    std::size_t* looks;
  };

  protocol::MemberId join(protocol::Role role) {
    const protocol::MemberId member_id = protocol::max_members + control().members_used.load();
    control().admit({member_id, role, protocol::Presence::active}, 0);
    return member_id;
  }

  os::SharedMemory memory_;
  protocol::ChannelMemory& shared_;
  protocol::MemberId receiver_;
  std::deque<Party> parties_;
  channel::Inbox<Source> inbox_;
  std::optional<std::uint32_t> changes_seen_;
};

/// Sends one message, and runs `then` after the sender's nth write. False if it has fewer.
bool interrupt_send(Crowd& crowd, std::size_t sender, long nth, const std::function<void()>& then) {
  static long writes_left = 0;
  static const std::function<void()>* action = nullptr;
  writes_left = nth;
  action = &then;
  os::after_shared_write = [] {
    if (--writes_left == 0) (*action)();
  };
  try {
    crowd.send(sender);
  } catch (const PeerLost&) {
    crowd.control().set_presence(crowd.id_of(sender), protocol::Presence::dead);
  }
  os::after_shared_write = nullptr;
  action = nullptr;
  return writes_left <= 0;
}

}  // namespace

TEST(Inbox, AMessageTakesAFewLooksHoweverManySendersThereAreAndTheOldestComesFirst) {
  constexpr std::size_t senders = 500;
  Crowd crowd(senders);
  for (std::size_t i = 0; i < senders; ++i) {
    crowd.send(77);
    ASSERT_EQ(crowd.receive(), 77);
  }
  EXPECT_LE(std::exchange(crowd.looks, 0), 2 * senders);

  for (std::size_t i = 0; i < 2 * senders; ++i) crowd.send(i * 7 % senders);
  for (std::size_t i = 0; i < 2 * senders; ++i) ASSERT_EQ(crowd.receive(), i * 7 % senders);
  EXPECT_LE(std::exchange(crowd.looks, 0), 6 * senders);

  for (std::size_t i = 0; i < senders; ++i) {
    crowd.control().set_presence(crowd.id_of(i), protocol::Presence::left);
    ASSERT_FALSE(crowd.receive());
  }
  EXPECT_LE(crowd.looks, 2 * senders);
  EXPECT_FALSE(crowd.has_rings());
}

TEST(Inbox, ASenderThatGivesNoHintsOrWhoseHintWasOverwrittenIsHeard) {
  Crowd crowd(20, 1);
  crowd.send(19);
  EXPECT_EQ(crowd.receive(), 19);
  for (const std::size_t sender : {3, 4}) {
    crowd.send(sender);
    for (std::uint32_t i = 0; i < protocol::ChannelTail::kept_hints; ++i) {
      crowd.tail().give_hint(crowd.id_of(0));
    }
    EXPECT_EQ(crowd.receive(), sender);
  }
  crowd.looks = 0;
  EXPECT_FALSE(crowd.receive());
  EXPECT_LE(crowd.looks, 2);
}

TEST(Inbox, ASenderThatStopsOrDiesAfterAnyWriteLosesNothingAndHoldsUpNobody) {
  for (const bool kills : {false, true}) {
    long nth = 0;
    for (bool was_reached = true; was_reached;) {
      Crowd crowd(12);
      std::vector<std::size_t> heard;
      const auto hear_another = [&] {
        crowd.send(1);
        while (const auto sender = crowd.receive()) heard.push_back(*sender);
        EXPECT_EQ(std::ranges::count(heard, 1), 1) << "write " << nth;
        std::erase(heard, 1);
      };
      was_reached = interrupt_send(crowd, 0, ++nth, [&] {
        hear_another();
        if (kills) throw PeerLost("killed");
      });
      const bool is_due = !heard.empty() || crowd.is_listed(0);
      hear_another();
      EXPECT_EQ(heard.size(), is_due ? 1 : 0) << "write " << nth;
    }
    EXPECT_GT(nth, 10);
  }
}

TEST(Inbox, SendersAndAReceiverThatSleepWakeEachOther) {
  constexpr std::size_t senders = 10;
  constexpr int each = 300;
  Crowd crowd(senders);
  const auto await = [](auto& bell, const auto& is_done) {
    const auto look = [&] { return is_done() ? os::Progress::done : os::Progress::idle; };
    return os::wait_at(bell, os::Deadline(Seconds(60)), look, [] {});
  };
  std::vector<std::jthread> threads;
  threads.reserve(senders);
  for (std::size_t sender = 0; sender < senders; ++sender) {
    threads.emplace_back([&, sender] {
      os::Doorbell& common = crowd.control().space;
      os::EitherBell bells(common, os::EitherBell::is_offered()
                                       ? crowd.tail().own_bell(crowd.id_of(sender))
                                       : common);
      for (int i = 0; i < each; ++i) ASSERT_TRUE(await(bells, [&] { return crowd.send(sender); }));
    });
  }
  std::vector<int> counts(senders);
  for (std::size_t i = 0; i < senders * each; ++i) {
    std::optional<std::size_t> sender;
    await(crowd.control().arrivals, [&] { return (sender = crowd.receive()).has_value(); });
    ++counts.at(sender.value());
  }
  EXPECT_EQ(counts, std::vector(senders, each));
}

}  // namespace tensorshm::test
