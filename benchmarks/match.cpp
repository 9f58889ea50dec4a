// Times a cache's match beside three busy processes, for bench_match.py.

#include <array>
#include <csignal>
#include <numeric>
#include <random>
#include <tensorshm/tensorshm.hpp>

#include "two_processes.hpp"

namespace {

constexpr std::size_t run_keys = 512;
constexpr std::size_t runs = 2048;
constexpr std::size_t key_bytes = 32;

/// The keys of one prefix, which a caller would have just hashed.
class Run {
 public:
  explicit Run(std::uint64_t number) {
    for (std::size_t i = 0; i < run_keys; ++i) {
      words_[i] = {number, i, ~number, i * number};
      keys_[i] = {reinterpret_cast<const char*>(words_[i].data()), key_bytes};
    }
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  tensorshm::Cache::Keys keys() const { return keys_; }
  void put(const tensorshm::Cache& cache) const {
    tensorshm::Dims indices(run_keys);
    std::iota(indices.begin(), indices.end(), 0);
    const tensorshm::TensorView rows{words_.data(), {run_keys, key_bytes}, tensorshm::DType::uint8};
    cache.put({}, keys_, {&rows, 1}, indices);
  }

 private:
  std::array<std::array<std::uint64_t, key_bytes / 8>, run_keys> words_{};
  std::array<std::string_view, run_keys> keys_;
};

tensorshm::Cache open_cache() {
  return {tensorshm::Store::connect(), "match", {key_bytes, 2 * runs * run_keys * key_bytes}};
}

/// It looks up the same prefixes, and stores others, which evict each other.
[[noreturn]] void keep_busy(unsigned seed) {
  ::alarm(120);
  const tensorshm::Cache cache = open_cache();
  for (std::mt19937_64 random(seed);;) {
    for (int i = 0; i < 8; ++i) cache.match(Run(random() % runs).keys());
    Run(random()).put(cache);
  }
}

void time_matches() {
  const tensorshm::Cache cache = open_cache();
  std::mt19937_64 random(0);
  std::vector<double> times;
  while (times.size() < 50'000) {
    const Run run(random() % runs);
    const auto start = std::chrono::steady_clock::now();
    const std::size_t count = cache.match(run.keys());
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    if (count == run_keys) times.push_back(took.count());
    if (count != run_keys) run.put(cache);
  }
  bench::report("match", times);
}

}  // namespace

int main() {
  std::vector<pid_t> others;
  int status = 0;
  try {
    const tensorshm::Cache cache = open_cache();
    for (std::size_t number = 0; number < runs; ++number) Run(number).put(cache);
    bench::require(cache.stats().blocks == runs * run_keys, "a block is missing");
    while (others.size() < 3) {
      others.push_back(::fork());
      if (others.back() == 0) keep_busy(others.size());
    }
    time_matches();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    status = 1;
  }
  for (const pid_t pid : others) {
    if (pid > 0 && ::kill(pid, SIGKILL) == 0) ::waitpid(pid, nullptr, 0);
  }
  return status;
}
