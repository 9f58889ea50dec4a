// The kernels that find and apply differences, held to a plain comparison on the host.

#include <numeric>
#include <random>
#include <set>

#include "backend/devices.hpp"
#include "backend/event.hpp"
#include "rig.hpp"

namespace tensorshm::test {
namespace {

using Checksum = std::pair<std::uint64_t, std::uint64_t>;

class DeltaTest : public DeviceTest {
 protected:
  struct Survey {
    Checksum newer;
    Checksum older;
    std::vector<unsigned> counts;
  };

  template <class T>
  Tensor put_array(const std::vector<T>& items) {
    const auto* first = reinterpret_cast<const std::uint8_t*>(items.data());
    return arrays_.emplace_back(upload({first, first + items.size() * sizeof(T)}));
  }

  template <class T>
  static std::vector<T> read_array(const Tensor& tensor) {
    const Bytes bytes = read(tensor);
    std::vector<T> items(bytes.size() / sizeof(T));
    std::memcpy(items.data(), bytes.data(), bytes.size());
    return items;
  }

  /// A copy that starts `skew` bytes past an aligned address.
  char* put_skewed(Bytes bytes, int skew) {
    bytes.insert(bytes.begin(), skew, 0xee);
    return static_cast<char*>(put_array(bytes).data()) + skew;
  }

  Delta job_for(const char* older, void* newer, std::size_t size, std::uint64_t seed = 7) {
    const auto bytes = static_cast<long long>(size);
    const std::vector<Delta::Tensor> table{{older, static_cast<char*>(newer), bytes, 0}};
    Delta job{.tensors = static_cast<Delta::Tensor*>(put_array(table).data()),
              .tensor_count = 1,
              .end_tile = (bytes + Delta::tile_bytes - 1) / Delta::tile_bytes};
    delta::set_seed(job, seed);
    return job;
  }

  void run(Delta job, Delta::Action action) {
    job.action = action;
    backend_for(device()).kernels().delta(stream, job);
    wait_for_stream(device(), stream);
  }

  Survey survey(Delta job, Delta::Action action = Delta::Action::compare) {
    const Tensor sums = put_array(std::vector<Delta::Word>(std::size_t{2} * Delta::sum_slots));
    const Tensor counts = put_array(std::vector<unsigned>(job.end_tile));
    job.sums = static_cast<Delta::Word*>(sums.data());
    job.counts = static_cast<unsigned*>(counts.data());
    run(job, action);
    Survey found{{}, {}, read_array<unsigned>(counts)};
    for (bool is_older = false; const Delta::Word word : read_array<Delta::Word>(sums)) {
      Checksum& sum = std::exchange(is_older, !is_older) ? found.older : found.newer;
      sum = {sum.first + word.low, sum.second + word.high};
    }
    return found;
  }

  Checksum checksum(const Bytes& bytes, std::uint64_t seed = 7) {
    char* const data = put_skewed(bytes, 0);
    return survey(job_for(data, data, bytes.size(), seed), Delta::Action::checksum).newer;
  }

  /// Gives the job room for these counts of records.
  void add_records(Delta& job, const std::vector<unsigned>& sizes) {
    std::vector<long long> starts(sizes.size() + 1);
    std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
    job.starts = static_cast<long long*>(put_array(starts).data());
    job.counts = static_cast<unsigned*>(put_array(std::vector<unsigned>(sizes.size())).data());
    records_ = put_array(std::vector<unsigned>(starts.back() + 1));
    job.records = static_cast<unsigned*>(records_->data());
  }

  unsigned word_past_the_records() { return read_array<unsigned>(*records_).back(); }

 private:
  std::vector<Tensor> arrays_;
  std::optional<Tensor> records_;
};

TEST_P(DeltaTest, ADifferenceOfAnySizeAndAlignmentGivesTheNewerBytes) {
  std::mt19937 random(1);
  constexpr std::size_t tile = Delta::tile_bytes;
  int round = 0;
  for (const std::size_t size : {1UL, 2UL, 5UL, 17UL, 16385UL, tile - 1, tile, 2 * tile + 3}) {
    for (const std::size_t one_in : {1, 9, 1000}) {
      SCOPED_TRACE(testing::Message() << size << " bytes, one in " << one_in);
      const Bytes older = pattern(size, ++round);
      Bytes newer = older;
      std::set<std::size_t> units;
      for (std::size_t at = 0; at < size; ++at) {
        if (random() % one_in != 0 && at + 1 != size) continue;
        newer[at] ^= 1U << random() % 8;
        units.insert(at / 2);
      }
      Delta job =
          job_for(put_skewed(older, round % 4 == 1), put_skewed(newer, round % 4 == 3), size);
      std::vector<unsigned> sizes(job.end_tile);
      for (const std::size_t unit : units) ++sizes[2 * unit / tile];
      const Survey found = survey(job);
      ASSERT_EQ(found.counts, sizes);
      EXPECT_EQ(found.older, checksum(older));
      EXPECT_EQ(found.newer, checksum(newer));

      for (std::size_t i = 0; i < sizes.size(); ++i)
        sizes[i] = std::min<std::size_t>(sizes[i], (std::min(size - i * tile, tile) + 3) / 4);
      add_records(job, sizes);
      run(job, Delta::Action::encode);
      EXPECT_EQ(word_past_the_records(), 0);

      Bytes guarded = older;
      guarded.push_back(0x5a);
      const Tensor patched = put_array(guarded);
      job.tensors = job_for(nullptr, patched.data(), size).tensors;
      run(job, Delta::Action::apply);
      newer.push_back(0x5a);
      EXPECT_EQ(read(patched), newer);
    }
  }
}

TEST_P(DeltaTest, ATensorThatChangedSinceItWasComparedWritesNothingPastItsRoom) {
  constexpr std::size_t size = Delta::tile_bytes;
  Delta job = job_for(put_skewed(pattern(size, 1), 0), put_skewed(pattern(size, 2), 0), size);
  add_records(job, {10});
  run(job, Delta::Action::encode);
  EXPECT_EQ(word_past_the_records(), 0);
}

TEST_P(DeltaTest, AChecksumTellsWhereAValueIsAndIsTheSameOnEveryDevice) {
  constexpr std::size_t size = 2UL * Delta::tile_bytes;
  std::set<Checksum> seen{checksum(Bytes(size)), checksum(Bytes(size), 8)};
  // Each is the first byte of another half word, word, row, band or tile.
  for (const std::size_t at : {0UL, 8UL, 16UL, 512UL, 16384UL, size / 2}) {
    Bytes bytes(size);
    bytes[at] = 1;
    seen.insert(checksum(bytes));
  }
  EXPECT_EQ(seen.size(), 8);
  Bytes counting(size + 5);
  std::iota(counting.begin(), counting.end(), 0);
  // Ranks of different releases compare these.
  EXPECT_EQ(checksum(counting), Checksum(13369295427004015255ULL, 4179966759184997446ULL));
}

INSTANTIATE_TEST_SUITE_P(On, DeltaTest, testing::Values(Device::cpu(), Device::cuda(0)));

}  // namespace
}  // namespace tensorshm::test
