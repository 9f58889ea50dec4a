// Which of a sender's threads may take space, by a clock that the test sets.

#include "channel/turns.hpp"

#include <gtest/gtest.h>

namespace tensorshm::test {

using channel::Turns;
using namespace std::chrono_literals;

TEST(Turns, TheOldestWaiterGoesFirstForAsLongAsSpaceReturns) {
  Turns turns;
  Turns::Time now;
  EXPECT_FALSE(turns.is_behind(Turns::no_ticket));
  const Turns::Ticket first = turns.join(now);
  const Turns::Ticket second = turns.join(now);
  EXPECT_FALSE(turns.is_behind(first));
  EXPECT_TRUE(turns.is_behind(second) && turns.is_behind(Turns::no_ticket));
  for (std::uint64_t freed = 1; freed < 100; ++freed) {
    turns.observe(freed, now += 40ms);
    ASSERT_TRUE(turns.holds_back(false, now));
  }
  turns.leave(first, now);
  EXPECT_FALSE(turns.is_behind(second));
}

TEST(Turns, OthersPassHalfOfTheTimeWhileNoSpaceReturnsAndASlowReceiverIsOutlasted) {
  for (const bool all_received : {false, true}) {
    Turns turns;
    turns.join({});
    int held_ms = 0;
    int run_ms = 0;
    int longest_ms = 0;
    for (Turns::Time now; now < Turns::Time(100s); now += 1ms) {
      run_ms = turns.holds_back(all_received, now) ? run_ms + 1 : 0;
      held_ms += run_ms != 0 ? 1 : 0;
      longest_ms = std::max(longest_ms, run_ms);
    }
    EXPECT_LT(held_ms, 67'000);
    EXPECT_EQ(longest_ms, all_received ? 1000 : 25'600);
  }
}

}  // namespace tensorshm::test
