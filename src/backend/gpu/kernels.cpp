#include <algorithm>
#include <array>
#include <map>

#include "backend/gpu/device.hpp"

namespace tensorshm::gpu {
namespace {

class GpuKernels final : public Job<Kernels> {
 public:
  using Job::Job;

  void zero(StreamRef stream, Range range) override {
    const Scope scope(gpu_);
    calls_.check(calls_.zero(stream, range), "zero GPU memory");
  }

  void copy(StreamRef stream, void* to, const void* from, std::uint64_t bytes) override {
    const Scope scope(gpu_);
    calls_.check(calls_.copy(stream, to, from, bytes), "copy on the GPU");
  }

  void copy_batch(StreamRef stream, std::span<const Copy> copies) override {
    for (CopyBatch batch{}; !copies.empty(); copies = copies.subspan(batch.count)) {
      batch.count = static_cast<int>(std::min<std::size_t>(copies.size(), CopyBatch::max_copies));
      std::copy_n(copies.begin(), batch.count, batch.copies);
      void* argument = &batch;
      launch(stream, Module::copies, "copy_batch",
             most_threads * batch.count * CopyBatch::blocks_for_each, &argument);
    }
  }

  void copy_to_peer(StreamRef stream, Device peer, void* to, const void* from,
                    std::uint64_t bytes) override {
    if (peer.kind != gpu_.device().kind) {
      throw Unsupported("cannot copy between GPUs of two vendors; go through the host");
    }
    const Scope scope(gpu_);
    calls_.check(calls_.copy_between(stream, peer.index, to, index_, from, bytes),
                 "copy between GPUs");
  }

  void copy_strided(StreamRef stream, void* to, const StridedSource& from) override {
    std::array<void*, 2> arguments{&to, const_cast<StridedSource*>(&from)};
    launch(stream, Module::copies, "copy_strided",
           from.run_count * (from.run_bytes / from.word_bytes), arguments.data());
  }

  void scatter(StreamRef stream, const Scatter& job, bool is_arena_here) override {
    constexpr long long threads_for_unit = 32;
    // Twice as many as fill the link of an H100. A read waits for its answer, and a write does not.
    const long long threads_for_link = (job.to_arena ? 8 : 16) * most_threads;
    const long long threads = unit_count(job) * threads_for_unit;
    void* argument = const_cast<Scatter*>(&job);
    launch(stream, Module::copies, "scatter",
           is_arena_here ? threads : std::min(threads, threads_for_link), &argument);
  }

  void signal(StreamRef stream, const Signal& signal) override {
    void* argument = const_cast<Signal*>(&signal);
    launch(stream, Module::groups, "signal_step", 1, &argument);
  }

  void transfer(StreamRef stream, const Transfer& job) override {
    void* argument = const_cast<Transfer*>(&job);
    launch(stream, Module::groups, "transfer", job.bytes / job.tensor.word_bytes, &argument);
  }

  void delta(StreamRef stream, const Delta& job) override {
    constexpr std::array names{"delta_checksum", "delta_compare", "delta_encode", "delta_apply"};
    // Enough to keep a GPU busy to the end, and few enough that their sums cost nothing to add.
    constexpr long long most_tiles = 8192;
    void* argument = const_cast<Delta*>(&job);
    launch(stream, Module::deltas, names.at(static_cast<std::size_t>(job.action)),
           std::min(job.end_tile - job.first_tile, most_tiles) * Delta::strands, &argument);
  }

 private:
  static constexpr long long most_threads = 256;

  void launch(StreamRef stream, Module module, const char* name, long long words,
              void** arguments) {
    constexpr long long most_blocks = 1 << 16;
    const long long threads = std::clamp(words, 1LL, most_threads);
    const long long blocks = std::clamp((words + threads - 1) / threads, 1LL, most_blocks);
    const Scope scope(gpu_);
    calls_.check(calls_.launch(stream, kernel(module, name), blocks, threads, arguments),
                 "launch a kernel");
  }

  Calls::Handle kernel(Module module, const char* name) {
    const std::lock_guard lock(mutex_);
    Calls::Handle& function = kernels_[name];
    if (function != nullptr) return function;
    Calls::Handle& loaded = modules_[module];
    if (loaded == nullptr) calls_.check(calls_.load(module, loaded), "load tensorshm's kernels");
    calls_.check(calls_.find_kernel(loaded, name, function), "find a kernel");
    return function;
  }

  std::mutex mutex_;
  std::map<Module, Calls::Handle> modules_;
  std::map<std::string_view, Calls::Handle> kernels_;
};

}  // namespace

std::unique_ptr<Kernels> make_kernels(GpuDevice& gpu) { return std::make_unique<GpuKernels>(gpu); }

}  // namespace tensorshm::gpu
