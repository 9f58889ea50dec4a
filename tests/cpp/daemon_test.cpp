#include <fcntl.h>

#include <list>

#include "client/client.hpp"
#include "daemon/entries/catalog.hpp"
#include "os/host_memory.hpp"
#include "os/lease.hpp"
#include "os/memfd.hpp"
#include "raw_client.hpp"
#include "rig.hpp"

namespace tensorshm::test {
namespace {

using protocol::Verdict;

protocol::Publish publish_request(std::uint64_t number, std::optional<Id> owner = {}) {
  return {.request = {{}, number}, .name = "a", .owner = owner};
}

}  // namespace

TEST_F(StoreTest, AClientThatPilesUpDescriptorsIsCutOff) {
  const RawClient client(store);
  client.greet();
  const std::vector<int> batch(os::max_packet_fds, STDERR_FILENO);
  const auto stage = [&] {
    decode_reply<protocol::Nothing>(client.ask(RawClient::encoded(protocol::Stage{}), batch).bytes);
  };
  const auto stage_many = [&] {
    for (int i = 0; i < 65; ++i) stage();
  };
  EXPECT_THROW(stage_many(), Error);
  EXPECT_FALSE(store.contains("a"));
}

TEST(Catalog, VersionsGrowAcrossRemoval) {
  daemon::ReplicatedState state;
  daemon::Catalog catalog(state);
  EXPECT_FALSE(catalog.apply(publish_request(1)).retired);
  EXPECT_EQ(catalog.apply(publish_request(2)).retired, (daemon::VersionKey{"a", 1}));
  EXPECT_EQ(catalog.apply(protocol::Remove{{{}, 3}, "a"}).result.version, 2);
  EXPECT_THROW(catalog.apply(protocol::Remove{{{}, 4}, "a"}), NotFound);
  EXPECT_EQ(catalog.apply(publish_request(5)).result.version, 3);
}

TEST(LastVersions, RecentNamesAreExactAndOlderOnesNeverFallInBoundedMemory) {
  constexpr std::uint64_t count = 3 * daemon::LastVersions::exact_names;
  const auto name = [](std::uint64_t number) { return "session/" + std::to_string(number); };
  const auto version = [](std::uint64_t number) { return number % 1000 + 1; };
  const auto is_entry = [](const std::string& it) { return it == "live"; };
  daemon::ReplicatedState state;
  std::optional<daemon::LastVersions> last(std::in_place, state, is_entry);
  last->note_version("live", 7);
  last->note_removal("live");  // And it has been published again since.
  for (std::uint64_t number = 0; number < count; ++number) {
    if (number <= daemon::LastVersions::exact_names) {
      ASSERT_EQ(last->of(name(number)), 0);
    }
    last->note_version(name(number), version(number));
    last->note_removal(name(number));
    state.commit();
    if (number % 70'000 == 0) last.emplace(state, is_entry).restore();
  }
  EXPECT_EQ(last->of("live"), 7);
  for (std::uint64_t number = 0; number < count; number += 7) {
    const bool is_recent = count - number <= daemon::LastVersions::exact_names;
    ASSERT_GE(last->of(name(number)), version(number));
    ASSERT_TRUE(!is_recent || last->of(name(number)) == version(number)) << number;
  }
  std::size_t bytes = 0;
  for (const auto& [key, record] : state.records()) bytes += key.size() + record.bytes.size();
  EXPECT_LT(bytes, 4 << 20);
}

TEST(Closer, LargeFilesThatAreDroppedInPassingAreNotClosedOnTheServingThread) {
  const auto make = [](std::uint64_t bytes) {
    os::Fd file = os::make_memfd("segment", bytes);
    os::allocate_pages(file);
    return file;
  };
  std::vector<os::Fd> later;
  {
    const os::SlowCloses diverted([&](os::Fd fd) { later.push_back(std::move(fd)); });
    const os::Fd large = make(2 * os::SlowCloses::quick_bytes);
    make(4096);
    os::open_spare();
    os::take_lease(large, 0);
    EXPECT_FALSE(os::is_leased(large));
  }
  ASSERT_EQ(later.size(), 1);
  EXPECT_EQ(later[0].size_bytes(), 2 * os::SlowCloses::quick_bytes);
}

TEST(Catalog, ARetriedRequestIsAppliedOnce) {
  daemon::ReplicatedState state;
  daemon::Catalog catalog(state);
  catalog.apply(publish_request(1));
  catalog.apply(protocol::Remove{{{}, 2}, "a"});
  EXPECT_EQ(catalog.apply(publish_request(1)).result.version, 1);
  EXPECT_EQ(catalog.apply(protocol::Remove{{{}, 2}, "a"}).result.version, 1);
  EXPECT_TRUE(catalog.entries().empty());
}

TEST(Catalog, AnOwnersEndTakesOnlyItsOwnEntriesAndClaims) {
  daemon::ReplicatedState state;
  daemon::Catalog catalog(state);
  catalog.apply(publish_request(1, Id{1}));
  catalog.apply(publish_request(2, Id{2}));
  EXPECT_EQ(catalog.apply(protocol::Claim{"b", Id{1}}), Verdict::granted);
  EXPECT_EQ(catalog.apply(protocol::Claim{"b", Id{2}}), Verdict::taken);
  EXPECT_EQ(catalog.apply(protocol::Claim{"a", Id{2}, 1}), Verdict::changed);
  EXPECT_TRUE(catalog.end_owner(Id{1}).retired.empty());
  EXPECT_EQ(catalog.apply(protocol::Claim{"b", Id{2}}), Verdict::granted);
  EXPECT_EQ(catalog.end_owner(Id{2}).retired.size(), 1);
  EXPECT_TRUE(catalog.entries().empty());
}

TEST_F(StoreTest, AnUnknownProtocolVersionIsRefusedWithBothNumbers) {
  protocol::Hello hello;
  hello.greeting.protocol = 77;
  const os::Packet reply = RawClient(store).ask(RawClient::encoded(hello) + "a later field");
  const auto failure = protocol::decode_body<protocol::Failure>(reply.bytes);
  EXPECT_EQ(failure.code, ErrorCode::unsupported);
  EXPECT_NE(failure.message.find("version 77 and the daemon speaks version 1"), std::string::npos);
}

TEST_F(StoreTest, TruncatedOversizedAndRandomMessagesGetATypedError) {
  const Bytes bytes = pattern(10);
  store.put({}, "a", {{"v", view_of(bytes)}});
  const std::string whole = RawClient::encoded(publish_request(1));
  std::vector<std::string> packets{whole, std::string(os::max_packet_bytes + 1, 'x')};
  for (std::size_t size = 1; size < whole.size(); ++size) packets.push_back(whole.substr(0, size));
  for (unsigned seed = 0; seed < 100; ++seed) {
    const Bytes noise = pattern(2 + seed, seed);
    packets.emplace_back(noise.begin(), noise.end());
  }
  for (const std::string& packet : packets) {
    for (const bool greeted : {false, true}) {
      const RawClient client(store);
      if (greeted) client.greet();
      const bool may_be_a_later_request =
          greeted && packet.size() >= 6 && packet.size() <= os::max_packet_bytes &&
          protocol::decode_header(packet).type > protocol::Type::next_cache;
      EXPECT_EQ(protocol::decode_body<protocol::Failure>(client.ask(packet).bytes).code,
                may_be_a_later_request ? ErrorCode::unsupported : ErrorCode::format);
    }
  }
  EXPECT_EQ(store.get("a").version(), 1);
}

TEST_F(StoreTest, AManifestThatIsNotSealedIsRefused) {
  const os::Fd null(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  const std::array fds{null.get()};
  EXPECT_THROW(detail::Client::of(store)->call(publish_request(1), fds), FormatError);
  EXPECT_FALSE(store.contains("a"));
}

TEST_F(StoreTest, ClientsThatDoNotReadKeepFewDescriptorsInFlight) {
  const Bytes bytes = pattern(10);
  const auto ask_many = [&](const auto& request) {
    std::list<RawClient> paused;
    for (int i = 0; i < 200; ++i) {
      paused.emplace_back(store).greet();
      paused.back().send(RawClient::encoded(request));
    }
    return paused;
  };
  const auto descriptors_sent_to = [](const std::list<RawClient>& paused) {
    std::size_t count = 0;
    for (const RawClient& client : paused) count += client.receive().fds.size();
    return count;
  };
  const auto waiters = ask_many(protocol::Wait{{"a"}});
  ASSERT_FALSE(store.contains("a"));
  store.put({}, "a", {{"v", view_of(bytes)}});
  EXPECT_EQ(descriptors_sent_to(waiters), 0);
  EXPECT_EQ(waiters.front().ask(RawClient::encoded(protocol::More{})).fds.size(), 2);
  const auto getters = ask_many(protocol::Get{"a"});
  EXPECT_EQ(store.get("a").version(), 1);
  EXPECT_LE(descriptors_sent_to(getters), 256);
}

TEST_F(StoreTest, ClientsThatSayNothingOrNeverReadDelayNobody) {
  const Bytes bytes = pattern(10);
  store.put({}, "a", {{"v", view_of(bytes)}});
  const RawClient silent(store);
  const RawClient deaf(store);
  deaf.greet();
  const std::string request = RawClient::encoded(protocol::Get{"a"});
  EXPECT_TRUE(eventually([&] { return !deaf.send(request); }));
  EXPECT_EQ(store.get("a").version(), 1);
  EXPECT_EQ(store.put({}, "a", {{"v", view_of(bytes)}}), 2);
}

}  // namespace tensorshm::test
