// What a server leaves to a later release's, which must carry on from it.

#include <gtest/gtest.h>

#include "core/hash.hpp"
#include "core/text.hpp"
#include "daemon/caches/records.hpp"
#include "daemon/channels/channel.hpp"
#include "daemon/groups/group.hpp"
#include "daemon/records.hpp"
#include "daemon/server/endpoint.hpp"
#include "fuzz/samples.hpp"
#include "golden.hpp"
#include "server_parts.hpp"

namespace tensorshm::test {
namespace {

using fuzz::counting_from;

void ignore_change() {}

/// Fills a replicated state. Neighbouring fields differ where they can, so that a swap of two
/// shows.
class GoldenState : public ::testing::Test {
 protected:
  GoldenState() {
    add_entries();
    add_channel();
    add_group();
    add_the_rest();
    first_.state.commit();
  }

  /// The recorded bytes, with this process's descriptors.
  daemon::ReplicatedState::Records recorded() const {
    daemon::ReplicatedState::Records records = first_.state.records();
    GoldenRecords ours;
    for (const auto& [key, record] : records) {
      ours[golden_name(key)] =
          Encoder::of(std::uint64_t{record.fds.size()}, without_own_pid(key, record.bytes));
    }
    GoldenRecords golden = expect_golden("ledger", 1, ours);
    for (auto& [key, record] : records) {
      Decoder in(golden[golden_name(key)]);
      in.take<std::uint64_t>();
      record.bytes = in.take<std::string>();
    }
    return records;
  }

 private:
  /// An owner's key has its id as raw bytes.
  static std::string golden_name(const std::string& key) {
    return key.starts_with("owner/") ? "owner/" + to_hex(key.substr(6)) : key;
  }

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

  os::Fd liveness_pipe() {
    os::LivenessPipe line;
    held_.push_back(os::share(std::move(line.held)));
    return std::move(line.watched);
  }

  daemon::VersionKey publish(protocol::Publish request, std::vector<os::Fd> fds) {
    request.request = {.client = counting_from(0x10), .number = ++requests_};
    fds.push_back(os::make_sealed_memfd("golden", "a manifest"));
    auto held =
        first_.versions.prepare(request, first_.catalog.resolve(request.sources), std::move(fds));
    const daemon::Catalog::Outcome outcome = first_.catalog.apply(request);
    daemon::VersionKey key = daemon::VersionKey::of(request.name, outcome.result);
    first_.versions.add(key, std::move(held));
    if (outcome.retired) first_.versions.retire(*outcome.retired);
    return key;
  }

  void add_entries() {
    const Id whole = counting_from(0x30);
    const Id memory = counting_from(0x40);
    const auto old = publish({.name = "whole", .id = counting_from(0x20), .nbytes = 0x21}, {});
    held_.push_back(first_.versions.lease(old, {counting_from(0x22), {0x23, "engine"}}));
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
    const daemon::ChannelRecord saved{.id = counting_from(0x70),
                                      .joins = 0x71,
                                      .senders_joined = 0x61,
                                      .rings_added = 0x51,
                                      .next_dead_index = 0x74,
                                      .removed = true,
                                      .sent = 0x75,
                                      .sent_bytes = 0x76,
                                      .lost = 0x77};
    daemon::Channel channel(first_.context, "frames", saved,
                            os::share(os::make_memfd("golden", sizeof(protocol::ChannelControl))),
                            ignore_change);
    const protocol::MemberId sender = channel.join({.layout = 1,
                                                    .name = "frames",
                                                    .member = counting_from(0x80),
                                                    .role = protocol::Role::sender,
                                                    .transient = true},
                                                   liveness_pipe(), {0x81, "camera"});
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
    daemon::Group group(first_.context, "ranks", {.id = counting_from(0xA0), .size = 4},
                        os::share(os::make_memfd("golden", sizeof(protocol::GroupControl))),
                        ignore_change);
    group.join({.name = "ranks", .member = counting_from(0xB0), .rank = 2, .size = 4},
               liveness_pipe(), {0xB1, "trainer"});
    const protocol::Offered offered{region(), counting_from(0xC0), "int8 [2]"};
    group.offer({.name = "ranks", .rank = 2, .offered = offered}, memfds({4096, 4096}));
  }

  void add_the_rest() {
    const auto some_fds = [](std::size_t count) {
      return std::vector(count, os::share(os::make_memfd("golden", 1)));
    };
    const daemon::OptionsRecord options{
        .group = 0xD1,
        .idle_exit_milliseconds = 0xD2,
        .limits = {{.kind = DeviceKind::cuda, .device_uuid = counting_from(0xD3), .bytes = 0xD4},
                   {.bytes = 0xD5}}};
    first_.state.put({}, options, some_fds(1));
    first_.state.put({}, daemon::StartRecord{.id = counting_from(0xE0), .at = 0xE1});
    first_.state.put({}, daemon::EndpointRecord{.socket_inode = 0xE2}, some_fds(4));
    first_.state.put("quiet", daemon::EndingRecord{.senders = 0xE3, .at = 0xE4});
    daemon::Roster<daemon::OwnerRecord>(first_.events, first_.state, {}, {})
        .admit({counting_from(0x52)}, liveness_pipe());
  }

  ServerParts first_;
  std::vector<os::SharedFd> held_;
  std::uint64_t requests_ = 0;
};

TEST_F(GoldenState, EntriesHoldersAndClaimsCarryOn) {
  ServerParts next(recorded());
  EXPECT_EQ(next.catalog.current("whole").id, counting_from(0x30));
  EXPECT_TRUE(next.catalog.has_applied({.client = counting_from(0x10), .number = 3}));
  EXPECT_EQ(next.catalog.apply(protocol::Claim{.name = "coming"}), protocol::Verdict::taken);

  std::vector<os::SharedFd> manifests;
  std::vector<std::string> found;
  for (const protocol::Listed& it : next.versions.list({}, next.catalog, manifests).versions) {
    found.push_back(fmt::format("{} {} {}", it.name, it.version, it.current ? "current" : "old"));
    for (const protocol::HolderRecord& holder : it.holders) found.back() += " " + holder.command;
  }
  EXPECT_EQ(found, (std::vector<std::string>{"slice 1 current", "whole 1 old engine",
                                             "whole 2 current entry:slice"}));
  // Its own lease, one on its source, and the source's two segments.
  EXPECT_EQ(next.versions.open({"slice", 1}, {}).size(), 4U);
  EXPECT_EQ(next.catalog.end_owner(counting_from(0x52)).retired.size(), 1U);
}

TEST_F(GoldenState, AChannelAndAGroupCarryOn) {
  ServerParts next(recorded());
  std::optional<daemon::Channel> channel;
  next.state.for_each<daemon::ChannelRecord>(
      [&](const auto& name, const auto& saved, const auto& fds) {
        channel.emplace(next.context, name, saved, fds.at(0), ignore_change);
      });
  std::optional<daemon::Group> group;
  next.state.for_each<daemon::GroupRecord>(
      [&](const auto& name, const auto& saved, const auto& fds) {
        group.emplace(next.context, name, saved, fds.at(0), ignore_change);
      });
  if (!channel || !group) FAIL() << "the replicated state lacks one of them";

  const protocol::ChannelReport report = channel->report();
  EXPECT_EQ(std::tuple(report.name, report.depth, report.capacity_bytes, report.lost),
            std::tuple("frames", 3U, 0x91U, 0x77U));
  EXPECT_EQ(report.members.at(0).process.command, "camera");

  std::vector<os::SharedFd> segments;
  EXPECT_EQ(group->collect(2, segments).description, "int8 [2]");
  EXPECT_EQ(segments.size(), 2U);
  EXPECT_EQ(group->report().ranks.at(0).process.command, "trainer");
}

TEST_F(GoldenState, ReleasedRecordsAreHandedOverInTheReleasedFormat) {
  EXPECT_EQ(daemon::check_records(recorded()), daemon::HandoverFormat::first_records);
}

TEST_F(GoldenState, ATrialRefusesAnyRecordThatItCannotReadInFull) {
  const auto expect_refused = [](const std::string& key, const daemon::Record& record) {
    try {
      daemon::check_records({{key, record}});
      ADD_FAILURE() << "it was accepted: " << key;
    } catch (const Unsupported& error) {
      EXPECT_NE(std::string(error.what()).find(quote(key)), std::string::npos) << error.what();
    }
  };
  for (const auto& [key, record] : recorded()) {
    for (std::size_t size = 0; size < record.bytes.size(); ++size) {
      expect_refused(key, {record.bytes.substr(0, size), record.fds});
    }
    expect_refused(key, {record.bytes + "more", record.fds});
    expect_refused("later-" + key, record);
    daemon::Record with_more_fds = record;
    with_more_fds.fds.resize(record.fds.size() + 1);
    expect_refused(key, with_more_fds);
  }
}

TEST(Golden, AddedRecordsAreWrittenAsRecordedAndNeedTheSecondFormat) {
  const daemon::RegionRecord region{
      .id = counting_from(0x20), .bytes = 0x21, .segment_bytes = 0x22};
  const daemon::ReservationRecord reservation{counting_from(0x10), {region}, 0x11};
  const daemon::RemovedNamesRecord removed{{{stable_hash("name"), 0x31}}, 0x32};
  daemon::ReservationRecord for_copy = reservation;
  for_copy.copy = {.due = 0x41, .wakes = "woken", .victims = {"victim"}, .kept = "kept"};
  const daemon::EntryRecord tiered{
      .current = {.version = 0x51},
      .nbytes = 0x52,
      .owner = {},
      .tier = {.evictable = true,
               .evictions = 0x53,
               .evicted_from = region,
               .spare = {{.version = 0x54, .id = counting_from(0x60), .moves = 0x55}},
               .spares_moves = 0x56}};
  const daemon::EvictionsRecord evictions{.kind = DeviceKind::cuda,
                                          .device_uuid = counting_from(0x70),
                                          .entries = 0x71,
                                          .spares = 0x72};
  const daemon::CacheRecord cache{.id = counting_from(0x80), .block_bytes = 0x81, .blocks = 0x82};
  const daemon::CacheMemberRecord member{0x91, counting_from(0x90), {{0x92, "python"}}};
  GoldenRecords golden =
      expect_golden("ledger", 2,
                    {{"reservation/", daemon::encode_record(reservation)},
                     {"reservation/copy", daemon::encode_record(for_copy)},
                     {"entry/tiered", daemon::encode_record(tiered)},
                     {"evictions/", daemon::encode_record(evictions)},
                     {"cache/", daemon::encode_record(cache)},
                     {"arena/", daemon::encode_record(daemon::ArenaRecord{region})},
                     {"cache-member/", daemon::encode_record(member)},
                     {"removed/", daemon::encode_record(removed)}});
  std::map<std::string, int> fd_counts{
      {"reservation", 1}, {"cache", 1}, {"arena", 1}, {"cache-member", 2}};
  for (const auto& [key, bytes] : golden) {
    const std::vector fds(fd_counts[key.substr(0, key.find('/'))],
                          os::share(os::make_memfd("golden", 1)));
    EXPECT_EQ(daemon::check_records({{key, {bytes, fds}}}), daemon::HandoverFormat::any_records);
  }
}

TEST(Golden, TheHandoverFileIsWrittenAndReadAsRecorded) {
  using daemon::Duty;
  const daemon::HandoverFile file{
      .format = daemon::HandoverFormat::first_records,
      .duty = Duty::upgraded_server,
      .partner_pid = 0x11,
      .partner_socket = 0x12,
      .predecessor_pid = 0x13,
      .predecessor_socket = 0x14,
      .records = {{.key = "key", .bytes = "bytes", .fds = {0x15, 0x16}}}};
  GoldenRecords golden = expect_golden(
      "handover", 1,
      {{"file", file.encode()},
       {"enum.Duty",
        Encoder::of(Duty::server, Duty::standby, Duty::upgraded_server, Duty::trial)}});
  std::string& bytes = golden["file"];
  EXPECT_EQ(to_hex(daemon::HandoverFile::decode(bytes).encode()), to_hex(file.encode()));
  bytes.at(8) = 2;
  EXPECT_EQ(daemon::HandoverFile::decode(bytes).records.at(0).key, "key");
  bytes.at(8) = 3;
  EXPECT_THROW(daemon::HandoverFile::decode(bytes), Unsupported);
}

}  // namespace
}  // namespace tensorshm::test
