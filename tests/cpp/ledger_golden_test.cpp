// What a server leaves to a later release's, which must carry on from it.

#include <gtest/gtest.h>

#include "daemon/channel.hpp"
#include "daemon/group.hpp"
#include "daemon/handover.hpp"
#include "daemon/holdings.hpp"
#include "fuzz/samples.hpp"
#include "golden.hpp"

namespace tensorshm::test {
namespace {

using fuzz::counting_from;

/// The parts of a server that keep what users stored.
struct LedgerParts {
  explicit LedgerParts(daemon::Ledger::Records records = {}) : ledger(std::move(records)) {}

  daemon::Ledger ledger;
  daemon::Events events;
  daemon::Closer closer{events};
  daemon::Quota quota{{}};
  daemon::Catalog catalog{ledger};
  daemon::Holdings holdings{ledger, quota};
  daemon::Channel::Context for_channels{events, ledger, closer, quota, {}};
  daemon::Group::Context for_groups{events, ledger, {}};
};

/// Fills a ledger. Neighbouring fields differ where they can, so that a swap of two shows.
class GoldenLedger : public ::testing::Test {
 protected:
  GoldenLedger() {
    add_entries();
    add_channel();
    add_group();
    first_.ledger.commit();
  }

  /// The recorded bytes, with this process's descriptors.
  daemon::Ledger::Records recorded() const {
    daemon::Ledger::Records records = first_.ledger.records();
    GoldenRecords ours;
    for (const auto& [key, record] : records) {
      ours[key] = Encoder::of(std::uint64_t{record.fds.size()}, without_own_pid(key, record.bytes));
    }
    for (const auto& [key, bytes] : expect_golden("ledger", daemon::handover_format, ours)) {
      Decoder in(bytes);
      in.take<std::uint64_t>();
      records[key].bytes = in.take<std::string>();
    }
    return records;
  }

 private:
  /// An entry that borrows from another holds it under the server's PID.
  static std::string without_own_pid(const std::string& key, const std::string& bytes) {
    if (!key.starts_with("holder/")) return bytes;
    auto holder = Decoder(bytes).take<protocol::HolderRecord>();
    if (holder.command.starts_with("entry:")) holder.pid = 0;
    return Encoder::of(holder);
  }

  static std::vector<os::Fd> memfds(std::initializer_list<std::uint64_t> sizes_bytes) {
    std::vector<os::Fd> fds;
    for (const std::uint64_t bytes : sizes_bytes) fds.push_back(os::make_memfd("golden", bytes));
    return fds;
  }

  static Region region() {
    return {.id = counting_from(0x11), .bytes = 8192, .segment_bytes = 4096};
  }

  os::Fd lifeline() {
    os::Lifeline line;
    held_.push_back(daemon::share(std::move(line.held)));
    return std::move(line.watched);
  }

  daemon::VersionKey publish(protocol::Publish request, std::vector<os::Fd> fds) {
    request.request = {.client = counting_from(0x10), .number = ++requests_};
    fds.push_back(os::make_sealed_memfd("golden", "a manifest"));
    auto held =
        first_.holdings.prepare(request, first_.catalog.resolve(request.sources), std::move(fds));
    const daemon::Catalog::Outcome outcome = first_.catalog.apply(request);
    daemon::VersionKey key = daemon::VersionKey::of(request.name, outcome.result);
    first_.holdings.add(key, std::move(held));
    if (outcome.retired) first_.holdings.retire(*outcome.retired);
    return key;
  }

  void add_entries() {
    const Id whole = counting_from(0x30);
    const Id memory = counting_from(0x40);
    const auto old = publish({.name = "whole", .id = counting_from(0x20), .nbytes = 0x21}, {});
    held_.push_back(first_.holdings.lease(old, {counting_from(0x22), {0x23, "engine"}}));
    publish({.name = "whole", .id = whole, .nbytes = 0x31, .regions = {{memory, 2}}},
            memfds({4096, 4096}));
    publish({.name = "slice",
             .id = counting_from(0x50),
             .nbytes = 0x51,
             .regions = {{memory, 0}},
             .owner = counting_from(0x52),
             .sources = {{"whole", whole}},
             .lenders = {whole}},
            {});
    first_.catalog.apply(protocol::Claim{.name = "coming", .owner = counting_from(0x60)});
  }

  void add_channel() {
    const daemon::Channel::State state{.id = counting_from(0x70),
                                       .joins = 0x71,
                                       .senders_joined = 0x61,
                                       .rings_added = 0x51,
                                       .next_dead_seat = 0x74,
                                       .removed = true,
                                       .sent = 0x75,
                                       .sent_bytes = 0x76,
                                       .lost = 0x77};
    daemon::Channel channel(first_.for_channels, "frames", state,
                            daemon::share(os::make_memfd("golden", sizeof(protocol::Hub))));
    const protocol::Ticket sender = channel.join({.layout = 1,
                                                  .name = "frames",
                                                  .member = counting_from(0x80),
                                                  .role = protocol::Role::sender,
                                                  .transient = true},
                                                 lifeline(), {0x81, "camera"});
    channel.add_ring({.id = counting_from(0x90),
                      .sender = sender,
                      .depth = 3,
                      .capacity_bytes = 0x91,
                      .alignment_bytes = 256,
                      .first_sequence = 0x92,
                      .region = region()},
                     memfds({protocol::Ring::size_bytes(3), 4096, 4096}));
  }

  void add_group() {
    daemon::Group group(first_.for_groups, "ranks", {.id = counting_from(0xA0), .size = 4},
                        daemon::share(os::make_memfd("golden", sizeof(protocol::Board))));
    group.join({.name = "ranks", .member = counting_from(0xB0), .rank = 2, .size = 4}, lifeline(),
               {0xB1, "trainer"});
    const protocol::Offered offered{region(), counting_from(0xC0), "int8 [2]"};
    group.offer({.name = "ranks", .rank = 2, .offered = offered}, memfds({4096, 4096}));
  }

  LedgerParts first_;
  std::vector<daemon::SharedFd> held_;
  std::uint64_t requests_ = 0;
};

TEST_F(GoldenLedger, EntriesHoldersAndClaimsCarryOn) {
  LedgerParts next(recorded());
  EXPECT_EQ(next.catalog.current("whole").id, counting_from(0x30));
  EXPECT_TRUE(next.catalog.has_applied({.client = counting_from(0x10), .number = 3}));
  EXPECT_EQ(next.catalog.apply(protocol::Claim{.name = "coming"}), protocol::Verdict::taken);

  std::vector<daemon::SharedFd> manifests;
  std::vector<std::string> found;
  for (const protocol::Listed& it : next.holdings.list({}, manifests).versions) {
    found.push_back(fmt::format("{} {} {}", it.name, it.version, it.current ? "current" : "old"));
    for (const protocol::HolderRecord& holder : it.holders) found.back() += " " + holder.command;
  }
  EXPECT_EQ(found, (std::vector<std::string>{"slice 1 current", "whole 1 old engine",
                                             "whole 2 current entry:slice"}));
  // Its own lease, one on its source, and the source's two segments.
  EXPECT_EQ(next.holdings.open({"slice", 1}, {}).size(), 4U);
  EXPECT_EQ(next.catalog.end_owner(counting_from(0x52)).retired.size(), 1U);
}

TEST_F(GoldenLedger, AChannelAndAGroupCarryOn) {
  LedgerParts next(recorded());
  std::optional<daemon::Channel> channel;
  next.ledger.for_each<daemon::Channel::State>(
      daemon::Channel::prefix, [&](const auto& name, const auto& state, const auto& fds) {
        channel.emplace(next.for_channels, name, state, fds.at(0));
      });
  std::optional<daemon::Group> group;
  next.ledger.for_each<daemon::Group::State>(
      daemon::Group::prefix, [&](const auto& name, const auto& state, const auto& fds) {
        group.emplace(next.for_groups, name, state, fds.at(0));
      });
  if (!channel || !group) FAIL() << "the ledger lacks one of them";

  const protocol::ChannelReport report = channel->report();
  EXPECT_EQ(std::tuple(report.name, report.depth, report.capacity_bytes, report.lost),
            std::tuple("frames", 3U, 0x91U, 0x77U));
  EXPECT_EQ(report.members.at(0).process.command, "camera");

  std::vector<daemon::SharedFd> segments;
  EXPECT_EQ(group->collect(2, segments).description, "int8 [2]");
  EXPECT_EQ(segments.size(), 2U);
  EXPECT_EQ(group->report().ranks.at(0).process.command, "trainer");
}

}  // namespace
}  // namespace tensorshm::test
