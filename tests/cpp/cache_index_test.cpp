// The cache's index alone, on plain memory: no daemon, no driver and no second process.

#include <gtest/gtest.h>

#include <deque>
#include <list>
#include <numeric>
#include <random>
#include <thread>

#include "cache/blocks.hpp"
#include "os/memfd.hpp"

namespace tensorshm::test {
namespace {

using cache::Held;
using protocol::CacheIndex;
using Numbers = std::vector<unsigned>;

/// One mapping for all members, so that ThreadSanitizer sees what they share. The block of key n
/// is the number n.
struct SharedCache {
  explicit SharedCache(std::uint32_t blocks)
      : memory(os::make_memfd("test", CacheIndex::size_bytes(blocks)),
               CacheIndex::size_bytes(blocks)),
        index(memory.bytes(), blocks),
        arena(blocks) {}

  os::SharedMemory memory;
  CacheIndex index;
  Numbers arena;
};

/// Keys of many lengths, which differ only at their ends.
struct NumberedKeys {
  explicit NumberedKeys(const Numbers& numbers) {
    for (const unsigned number : numbers)
      texts.push_back(std::string(number * 13 % 58, 'k') + std::to_string(number));
    views.assign(texts.begin(), texts.end());
  }
  std::vector<std::string> texts;
  std::vector<std::string_view> views;
};

Numbers run_of(unsigned first, unsigned count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

struct CacheUser {
  CacheUser(SharedCache& shared, std::uint8_t number)
      : shared(shared), number(number), blocks(shared.index, 7, number) {}

  Held hold(bool is_put, const Numbers& numbers, std::uint32_t flag = 0) {
    Held held{is_put ? cache::Direction::put : cache::Direction::get,
              {flag, shared.index.flag(number, {flag}).load() + 1}};
    const NumberedKeys keys(numbers);
    cache::Taking taking = blocks.begin(keys.views, [](auto /*flag*/) { return false; }, held);
    while (blocks.take(taking, 3, held)) {
    }
    return held;
  }
  void copy(bool is_put, const Numbers& numbers, const Held::Block& block) const {
    if (is_put) shared.arena[block.number] = numbers[block.position];
    EXPECT_EQ(shared.arena[block.number], numbers[block.position]) << "a block is wrong";
  }
  void finish(const Held& held) const {
    shared.index.flag(number, held.ticket).store(held.ticket.value);
  }
  std::size_t transfer(bool is_put, const Numbers& numbers) {
    const Held held = hold(is_put, numbers);
    for (const Held::Block& block : held.blocks) copy(is_put, numbers, block);
    finish(held);
    blocks.release(held);
    return held.blocks.size();
  }
  std::size_t put(const Numbers& numbers) { return transfer(true, numbers); }
  std::size_t get(const Numbers& numbers) { return transfer(false, numbers); }
  std::size_t match(const Numbers& numbers) const {
    return blocks.match(NumberedKeys(numbers).views);
  }

  SharedCache& shared;
  std::uint8_t number;
  cache::Blocks blocks;
};

void expect_whole_capacity(CacheUser& user) {
  const Numbers fresh = run_of(100'000, user.shared.arena.size());
  EXPECT_EQ(user.put(fresh), fresh.size()) << "capacity is lost";
  EXPECT_EQ(user.get(fresh), fresh.size());
}

void expect_no_twins(const CacheUser& user) {
  const auto is_there = [&](unsigned number) { return user.match({number}) == 1; };
  EXPECT_EQ(user.shared.index.count_ready(), std::ranges::count_if(run_of(1, 10), is_there));
}

/// Three members whose GPUs run late, and a daemon, in an order that a seed decides. After the
/// chosen write to the index, its writer is killed, or stands still while the others go on.
class CacheSimulation {
 public:
  CacheSimulation(unsigned seed, bool kills) : random_(seed), kills_(kills), shared_(3 + seed % 6) {
    for (std::uint8_t i = 0; i < 3; ++i) actors_.emplace_back(shared_, i * 100);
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
    // One that has been there all along must see all the room too.
    const auto survivor = std::ranges::find(actors_, false, &Actor::dead);
    if (!kills_) expect_no_twins(survivor->user);
    expect_whole_capacity(survivor->user);
    return writes_left_ <= 0;
  }

 private:
  struct Killed {};
  struct Actor {
    Actor(SharedCache& shared, std::uint8_t number) : user(shared, number) {}
    bool is_over() const { return dead ? recovered : calls_left == 0 && pending.empty(); }

    CacheUser user;
    std::list<Held> pending;
    std::deque<std::function<void()>> gpu;
    int calls_left = 6;
    bool busy = false, dead = false, unpinned = false, recovered = false;
  };

  bool chance(unsigned percent) { return random_() % 100 < percent; }

  void after_write() {
    if (!counting_ || --writes_left_ != 0) return;
    if (kills_) throw Killed();
    for (Actor& actor : actors_) actor.calls_left += 4;
    for (int i = 0; i < 300; ++i) step_any();
  }

  void step_any() {
    Actor& actor = actors_[random_() % actors_.size()];
    const bool gpu_steps = !actor.gpu.empty() && chance(actor.dead ? 20 : 60);
    counting_ = !gpu_steps;
    if (gpu_steps) {
      actor.gpu.front()();
      actor.gpu.pop_front();
    } else if (actor.dead) {
      step_daemon(actor);
    } else if (!std::exchange(actor.busy, true)) {
      try {
        step_member(actor);
      } catch (const Killed&) {
        actor.dead = true;
      }
      actor.busy = false;
    }
  }

  // A dead member's GPU goes on for a while. A server may be killed too, and the next repeats it.
  void step_daemon(Actor& actor) {
    if (actor.recovered) return;
    if (!actor.unpinned || chance(10)) {
      shared_.index.drop_pins(actor.user.number);
      actor.unpinned = true;
    } else if (chance(10)) {
      actor.gpu.clear();
      shared_.index.free_unfinished(actor.user.number);
      actor.recovered = chance(80);
    }
  }

  void step_member(Actor& actor) {
    actor.pending.remove_if([&](const Held& held) {
      if (!shared_.index.is_finished(actor.user.number, held.ticket)) return false;
      actor.user.blocks.release(held);
      return true;
    });
    if (actor.calls_left == 0 || chance(60)) return;
    --actor.calls_left;
    unsigned flag = 0;
    while (std::ranges::any_of(actor.pending, [&](auto& it) { return it.ticket.flag == flag; }))
      ++flag;
    const Numbers numbers = run_of(1 + random_() % 3 * 3, 1 + random_() % 4);
    if (chance(8)) return actor.user.blocks.clear();
    if (chance(10)) return void(actor.user.match(numbers));
    const bool is_put = chance(55);
    const Held& held = actor.pending.emplace_back(actor.user.hold(is_put, numbers, flag));
    for (const Held::Block& block : held.blocks) {
      if (is_put) actor.gpu.emplace_back([this, block] { shared_.arena[block.number] = 0; });
      actor.gpu.emplace_back([&actor, is_put, numbers, block] {
        if (is_put || !actor.dead) actor.user.copy(is_put, numbers, block);
      });
    }
    if (is_put && chance(5)) actor.user.blocks.discard(held);
    actor.gpu.emplace_back([&actor, held] { actor.user.finish(held); });
  }

  static inline CacheSimulation* current = nullptr;
  std::mt19937 random_;
  bool kills_;
  SharedCache shared_;
  std::deque<Actor> actors_;
  long writes_left_ = 0;
  bool counting_ = true;
};

void stop_after_each_write(bool kills) {
  long runs = 0;
  for (unsigned seed = 0; seed < 18; ++seed) {
    for (long write = 1; CacheSimulation(seed, kills).run(write); ++write, ++runs)
      ASSERT_FALSE(testing::Test::HasFailure()) << "seed " << seed << ", write " << write;
  }
  EXPECT_GT(runs, 2000);
}

TEST(CacheIndex, AMemberThatIsKilledAfterAnyWriteLeavesItWhole) { stop_after_each_write(true); }

TEST(CacheIndex, AMemberThatIsStoppedAfterAnyWriteHoldsUpNoOther) { stop_after_each_write(false); }

TEST(CacheIndex, ItEvictsExactlyAsAListInOrderOfUseWould) {
  for (const std::uint32_t capacity : {1, 5, 300}) {
    std::mt19937 random(capacity);
    SharedCache shared(capacity);
    std::array users{CacheUser(shared, 0), CacheUser(shared, 255)};
    std::list<unsigned> by_use;
    const auto is_there = [&](unsigned number) { return std::ranges::count(by_use, number) != 0; };
    for (int call = 0; call < 1500; ++call) {
      CacheUser& user = users.at(random() % 2);
      Numbers used = run_of(random() % (2 * capacity), 1 + random() % std::min(capacity, 9U));
      if (random() % 2 == 0) {
        const auto absent = std::ranges::count_if(used, std::not_fn(is_there));
        ASSERT_EQ(user.put(used), absent) << "call " << call;
      } else {
        const std::size_t count = random() % 2 == 0 ? user.match(used) : user.get(used);
        used.erase(std::ranges::find_if_not(used, is_there), used.end());
        ASSERT_EQ(count, used.size()) << "call " << call;
      }
      for (const unsigned number : used) by_use.remove(number);
      by_use.insert(by_use.begin(), used.begin(), used.end());
      by_use.resize(std::min<std::size_t>(by_use.size(), capacity));
      if (random() % 400 != 0) continue;
      user.blocks.clear();
      by_use.clear();
    }
    EXPECT_EQ(shared.index.count_ready(), by_use.size());
  }
}

TEST(CacheIndex, AKeyThatTwoWriteAtOnceEndsUpWithOneBlock) {
  SharedCache shared(4);
  std::array users{CacheUser(shared, 0), CacheUser(shared, 1)};
  const Numbers numbers{1, 2};
  const Held slow = users[0].hold(true, numbers);
  EXPECT_EQ(users[1].put(numbers), 2);
  for (const Held::Block& block : slow.blocks) users[0].copy(true, numbers, block);
  users[0].finish(slow);
  users[0].blocks.release(slow);
  EXPECT_EQ(shared.index.count_ready(), 2);
  EXPECT_EQ(users[1].put({3, 4}), 2);
  EXPECT_EQ(users[1].get({1, 2, 3, 4}), 4);
}

TEST(CacheIndex, ThreadsThatRaceReadOnlyWholeBlocks) {
  SharedCache shared(24);
  std::vector<std::thread> threads;
  std::atomic<std::size_t> read{0};
  for (std::uint8_t number = 0; number < 4; ++number) {
    threads.emplace_back([&, number] {
      std::mt19937 random(number);
      CacheUser user(shared, number);
      for (int call = 0; call < 4000; ++call) {
        const Numbers numbers = run_of(random() % 10 * 5, 1 + random() % 5);
        if (random() % 2 == 0) user.put(numbers);
        if (random() % 300 == 0) user.blocks.clear();
        user.match(numbers);
        read += user.get(numbers);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_GT(read, 10'000);
  CacheUser last(shared, 9);
  expect_whole_capacity(last);
}

}  // namespace
}  // namespace tensorshm::test
