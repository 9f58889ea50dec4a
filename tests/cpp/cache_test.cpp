#include <thread>

#include "memory/release.hpp"
#include "rig.hpp"

namespace tensorshm::test {
namespace {

constexpr std::int64_t row_bytes = 5000;

TensorView rows_of(const Tensor& tensor) {
  TensorView view = tensor.view();
  view.shape = {view.shape[0] / row_bytes, row_bytes};
  view.strides = {};
  return view;
}

TEST_P(DeviceTest, ACacheGivesBackTheRowsThatItWasGiven) {
  const Pool pool(device());
  for (const Device home : {Device::cpu(), device()}) {
    const Cache cache(store, "cache", {row_bytes, 4 * row_bytes, home});
    const Bytes bytes = pattern(3 * row_bytes);
    const Tensor source = upload(bytes);
    const Tensor target = pool.empty({}, {{3 * row_bytes}, DType::uint8});
    const std::array<std::string_view, 3> keys{"a", "b", "c"};
    stall(20);
    const CacheTransfer put = cache.put(stream, keys, std::array{rows_of(source)}, Dims{2, 0, 1});
    EXPECT_EQ(put.count(), 3);
    put.wait();
    EXPECT_EQ(cache.match(keys), 3);
    cache.get(stream, keys, std::array{rows_of(target)}, Dims{2, 0, 1}).wait();
    EXPECT_EQ(read(target), bytes);
    EXPECT_THROW(cache.get(stream, keys, std::array{rows_of(target)}, Dims{0, 1, 3}),
                 InvalidArgument);
    EXPECT_EQ(cache.stats().hits, 3);
    store.remove("cache");
    EXPECT_THROW(cache.match(keys), Closed);
  }
}

TEST_P(DeviceTest, ThreadsShareOneCacheWhileItIsClosed) {
  const Cache cache(store, "cache", {row_bytes, 6 * row_bytes});
  const Tensor source = upload(pattern(8 * row_bytes));
  const Pool pool(device());
  std::atomic<int> calls{0};
  std::vector<std::thread> threads;
  for (std::int64_t number = 0; number < 3; ++number) {
    threads.emplace_back([&, number] {
      const Tensor target = pool.empty({}, {{row_bytes}, DType::uint8});
      const Bytes all = pattern(8 * row_bytes);
      try {
        for (std::int64_t row = number;; row = (row + 3) % 8, ++calls) {
          const std::string text = std::to_string(row);
          const std::array<std::string_view, 1> key{text};
          cache.put(stream, key, std::array{rows_of(source)}, Dims{row}).wait();
          const CacheTransfer got = cache.get(stream, key, std::array{rows_of(target)}, Dims{0});
          got.wait();
          const Bytes wanted(&all[row * row_bytes], &all[row * row_bytes] + row_bytes);
          EXPECT_TRUE(got.count() == 0 || read(target) == wanted);
        }
      } catch (const Closed&) {
        // That is its end.
      }
    });
  }
  EXPECT_TRUE(eventually([&] { return calls > 200; }));
  cache.close();
  for (std::thread& thread : threads) thread.join();
}

TEST_P(StandinTest, APutThatFailsAtAnyDriverCallLosesNoBlockOfTheCache) {
  const Tensor source = upload(pattern(2 * row_bytes));
  const std::array<std::string_view, 2> keys{"a", "b"};
  const auto put = [&](const Cache& cache) {
    const CacheTransfer transfer = cache.put(stream, keys, std::array{rows_of(source)}, Dims{0, 1});
    fail_call(0);
    transfer.wait();
    return transfer.count();
  };
  int failures = 0;
  for (bool has_failed = true; has_failed; ++failures) {
    // The last round's memory goes on another thread, which must not be the one to meet the fault.
    if (store.contains("cache")) store.remove("cache");
    ASSERT_TRUE(eventually([&] { return store.usage().at("cpu").used_bytes == 0; }));
    ASSERT_TRUE(finish_releases());
    const Cache cache(store, "cache", {row_bytes, 2 * row_bytes});
    fail_call(failures + 1);
    try {
      has_failed = put(cache) != 2;
    } catch (const Error&) {
      EXPECT_EQ(cache.match(keys), 0);
      EXPECT_TRUE(eventually([&] { return put(cache) == 2; })) << "call " << failures;
    }
  }
  EXPECT_GT(failures, 5);
}

}  // namespace
}  // namespace tensorshm::test
