// A state machine that is misused stops the process, where going on would corrupt data.

#include <gtest/gtest.h>

#include "channel/space.hpp"
#include "daemon/entries/version_table.hpp"
#include "memory/pool/blocks.hpp"

namespace tensorshm::test {

class InvariantDeathTest : public testing::Test {
 protected:
  // Other tests leave threads behind.
  InvariantDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(InvariantDeathTest, ARingsBytesCannotBeFreedTwice) {
  channel::Space space(1024);
  ASSERT_EQ(space.take(512), 0);
  space.give_back(0, 256);
  EXPECT_DEATH(space.give_back(128, 256), "bytes are freed once");
  EXPECT_DEATH(space.give_back(256, 512), "bytes are freed once");
}

TEST_F(InvariantDeathTest, APoolsBlockCannotBeTakenOrFreedTwice) {
  std::array<std::byte, 1024> memory{};
  detail::Blocks blocks;
  detail::Block* block = blocks.add_segment(nullptr, memory.data(), memory.size(), true);
  EXPECT_DEATH(blocks.give(block, blocks.idle), "block is freed once");
  blocks.take(block, 512);
  EXPECT_DEATH(blocks.take(block, 512), "only free bytes");
}

TEST_F(InvariantDeathTest, AVersionCannotBeAddedTwice) {
  daemon::ReplicatedState state;
  os::EventLoop events;
  daemon::Context context(events, state, {});
  daemon::VersionTable versions(context);
  versions.add({"a", 1}, {});
  EXPECT_DEATH(versions.add({"a", 1}, {}), "published once");
}

}  // namespace tensorshm::test
