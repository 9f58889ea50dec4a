#include <cmath>
#include <future>

#include "backend/numbers.hpp"
#include "rig.hpp"

namespace tensorshm::test {
namespace {

template <class Work>
void on_ranks(int size, const Work& work) {
  std::vector<std::future<void>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank)
    ranks.push_back(std::async(std::launch::async, work, rank));
  for (std::future<void>& rank : ranks) rank.get();
}

TEST(Halves, EveryFloat16SurvivesWideningAndHalfwayValuesRoundToEven) {
  for (unsigned short bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const float unit = std::ldexp(1.0F, std::max(exponent, 1) - 25);
    const float value = unit * static_cast<float>((bits & 0x3FF) + (exponent != 0 ? 0x400 : 0));
    ASSERT_EQ(Float16::widen(bits), value);
    ASSERT_EQ(Float16::narrow(-value), bits | 0x8000);
    ASSERT_EQ(Float16::narrow(value + unit / 2), bits + bits % 2);
    ASSERT_EQ(Float16::narrow(std::nextafter(value + unit / 2, 0.0F)), bits);
  }
}

TEST_P(DeviceTest, RanksKeepInStepThroughManyMixedCollectives) {
  on_ranks(3, [&](int rank) {
    const Group group(store, "g", {.rank = rank, .size = 3, .device = device()});
    const Tensor own = group.symmetric({{4}, DType::int32})[rank];
    const Tensor all = group.symmetric({{3, 4}, DType::int32})[rank];
    for (int round = 0; round < 100; ++round) {  // The step's tag wraps around.
      fill(own, rank + round % 50);
      group.all_reduce(stream, own.view(), round % 2 == 0 ? Reduction::sum : Reduction::max);
      group.all_gather(stream, own.view(), all.view());
      group.broadcast(stream, all.view(), round % 3);
      group.check();
      ASSERT_EQ(read(all), Bytes(48, round % 2 == 0 ? 3 * (round % 50 + 1) : round % 50 + 2));
    }
  });
}

TEST_P(DeviceTest, ClosingAGroupEndsAnotherThreadsWait) {
  std::promise<void> failed;
  on_ranks(2, [&](int rank) {
    const Group group(store, "g", {.rank = rank, .size = 2, .device = device()});
    if (rank == 1) {
      failed.get_future().wait();
      EXPECT_THROW(group.barrier(stream), PeerLost);
      return;
    }
    auto waiter = std::async(std::launch::async, [&] { group.barrier(stream); });
    waiter.wait_for(std::chrono::milliseconds(50));
    group.close();
    EXPECT_THROW(waiter.get(), Closed);
    failed.set_value();
  });
}

TEST_P(StandinTest, AGroupLeaksNothingWhicheverDriverCallFails) {
  const auto use = [&] {
    const Group group(store, "g", {.device = device()});
    group.all_reduce(stream, group.symmetric({{4}, DType::float32})[0].view());
    group.close();
  };
  const auto held_now = [] { return count("reservations") + count("handles") + count("pins"); };
  use();
  const long before = held_now();
  for (long nth = 1, left = 0; left == 0; ++nth) {
    fail_call(nth);
    try {
      use();
    } catch (const DeviceError&) {
      // Any other error fails the test.
    }
    left = fail_call(0);
    ASSERT_EQ(held_now(), before) << "call " << nth;
  }
}

}  // namespace
}  // namespace tensorshm::test
