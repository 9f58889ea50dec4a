#include <thread>

#include "rig.hpp"

namespace tensorshm::test {

TEST_P(DeviceTest, ThreadsThatRefreshOneFollowerNeverGoBack) {
  const auto publish = [&](unsigned seed) {
    store.put({}, "a", {{"x", view_of(pattern(100, seed))}},
              {.device = device(), .metadata = {{"seed", std::to_string(seed)}}});
  };
  constexpr unsigned last = 40;
  publish(1);
  const Follower live(store, "a");
  const Tensor tensor = live["x"];
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&] {
      for (std::uint64_t seen = 0; seen < last;) {
        live.refresh(Seconds(0.01));
        const std::uint64_t now = std::stoul(live.metadata().at("seed"));
        ASSERT_GE(now, std::exchange(seen, now));
      }
    });
  }
  for (unsigned seed = 2; seed <= last; ++seed) publish(seed);
  threads.clear();
  EXPECT_EQ(live.version(), last);
  EXPECT_EQ(read(tensor), pattern(100, last));
}

TEST_P(StandinTest, ARefreshThatFailsAtAnyDriverCallKeepsTheOldVersion) {
  store.put({}, "a", {{"x", view_of(pattern(100, 1))}}, {.device = device()});
  const Follower live(store, "a");
  long nth = 0;
  for (long left = 0; left == 0;) {
    const auto next = static_cast<unsigned>(live.version() + 1);
    if (!live.stale())
      store.put({}, "a", {{"x", view_of(pattern(100, next))}}, {.device = device()});
    count("maps");  // So that no release is under way.
    fail_call(++nth);
    try {
      live.refresh();
    } catch (const DeviceError&) {
    }
    left = fail_call(0);
    ASSERT_FALSE(live.asleep());
    ASSERT_EQ(read(live["x"]), pattern(100, live.version())) << nth;
  }
  EXPECT_GT(nth, 3);
}

TEST_P(StandinTest, AnEditThatFailsAtAnyDriverCallLeavesTheFollowerOnAWholeVersion) {
  store.put({}, "a", {{"x", view_of(pattern(100))}}, {.device = device()});
  const Follower live(store, "a");
  long nth = 0;
  for (long left = 0; left == 0;) {
    live.switch_to("a");
    count("maps");  // So that no release is under way.
    fail_call(++nth);
    try {
      live.edit("b", {.copy = false});
      live.commit({});
    } catch (const DeviceError&) {
    }
    left = fail_call(0);
    ASSERT_FALSE(live.asleep());
    ASSERT_EQ(read(live["x"]), live.name() == "a" ? pattern(100) : Bytes(100)) << nth;
  }
  EXPECT_GT(nth, 6);
  EXPECT_EQ(live.name(), "b");
  EXPECT_THROW(live.commit({}), Closed);
}

TEST_P(StandinTest, AMoveThatFailsAtAnyDriverCallLeavesTheEntryWhole) {
  const Bytes bytes = pattern(1000);
  store.put({}, "a", {{"x", view_of(bytes)}}, {.device = device()});
  const long mapped = count("maps") - count("unmaps");
  for (const Device target : {Device::cpu(), device()}) {
    for (long nth = 1; store.get("a")["x"].device() != target; ++nth) {
      count("maps");
      fail_call(nth);
      try {
        store.move("a", target);
      } catch (const DeviceError&) {
      }
      fail_call(0);
      ASSERT_EQ(read(store.get("a")["x"]), bytes) << nth;
    }
  }
  EXPECT_EQ(store.get("a").version(), 1);
  EXPECT_EQ(count("maps") - count("unmaps"), mapped);
}

TEST_P(StandinTest, ARegisteredCopyThatFailsAtAnyDriverCallIsRefusedOrFinishedByStaging) {
  const Bytes bytes = pattern(33 << 20);
  store.put({}, "a", {{"x", view_of(bytes)}}, {.device = device()});
  store.move("a", Device::cpu());
  const long mapped = count("maps") - count("unmaps");
  int moves_despite_a_failure = 0;
  for (long nth = 1; nth < 40; ++nth) {  // Later calls only poll for the copy's end.
    count("maps");
    fail_call(nth);
    try {
      store.move("a", device(), {.keep = true});
    } catch (const DeviceError&) {
    }
    const long left = fail_call(0);
    if (store.info("a").spares.empty()) continue;
    moves_despite_a_failure += left == 0 ? 1 : 0;
    ASSERT_TRUE(read(store.get("a")["x"]) == bytes) << nth;
    store.put({}, "a", {{"x", view_of(bytes)}}, {.device = Device::cpu()});
  }
  EXPECT_GT(moves_despite_a_failure, 0);
  EXPECT_TRUE(store.make_room(device(), 1));
  store.remove("a");
  EXPECT_EQ(store.usage().at("cpu").used_bytes, 0);
  EXPECT_EQ(count("maps") - count("unmaps"), mapped);
}

}  // namespace tensorshm::test
