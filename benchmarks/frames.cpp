// Streams 1080p frames between two processes on GPU 0, through a channel and through a bare ring,
// for bench_frames.py. With any argument it only takes a few, to show that it works.

#include <cuda.h>

#include <array>
#include <atomic>
#include <tensorshm/tensorshm.hpp>

#include "frame_kernels_ptx.hpp"
#include "two_processes.hpp"

namespace {

using bench::require;
constexpr std::int64_t frame_bytes = 1920 * 1080 * 3;

void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

/// One process's stream and kernels.
class Gpu {
 public:
  Gpu() {
    CUcontext context = nullptr;
    CUmodule module = nullptr;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxPushCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    check(cuModuleLoadData(&module, frame_kernels_ptx));
    check(cuModuleGetFunction(&fill_, module, "fill_frame"));
    check(cuModuleGetFunction(&check_, module, "check_frame"));
    check(cuMemAlloc(&wrong_, sizeof(unsigned)));
    check(cuMemsetD8Async(wrong_, 0, sizeof(unsigned), stream));
  }

  void fill(void* frame, unsigned number) { launch(fill_, frame, number); }
  void inspect(void* frame, unsigned number) { launch(check_, frame, number); }
  void finish() const {
    unsigned wrong = 1;
    check(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(&wrong), wrong_, sizeof wrong, stream));
    check(cuStreamSynchronize(stream));
    require(wrong == 0, "a frame was wrong");
  }

  CUstream stream = nullptr;

 private:
  void launch(CUfunction kernel, void* frame, unsigned number) {
    unsigned words = frame_bytes / 4;
    std::array<void*, 4> arguments{&frame, &words, &number, &wrong_};
    check(cuLaunchKernel(kernel, 1024, 1, 1, 256, 1, 1, 0, stream, arguments.data(), nullptr));
  }

  CUfunction fill_ = nullptr;
  CUfunction check_ = nullptr;
  CUdeviceptr wrong_ = 0;
};

struct Link {
  std::string name;
  std::uint32_t depth;
  bool sends;
};

class ChannelEnd {
 public:
  ChannelEnd(Gpu& gpu, const tensorshm::Store& store, const Link& link, void* /*flags*/)
      : gpu_(gpu) {
    const tensorshm::SenderOptions options{tensorshm::Device::cuda(0),
                                           link.depth * std::uint64_t{frame_bytes}, link.depth};
    link.sends ? void(tx_.emplace(store, link.name, options)) : void(rx_.emplace(store, link.name));
  }

  void pass(unsigned number) {
    if (rx_) return gpu_.inspect(rx_->recv({gpu_.stream}).tensor(0).data(), number);
    tensorshm::Reservation out = tx_->reserve({gpu_.stream}, specs_);
    gpu_.fill(out.tensor(0).data(), number);
    out.commit();
  }

 private:
  Gpu& gpu_;
  tensorshm::NamedSpecs specs_{{"frame", {{1080, 1920, 3}, tensorshm::DType::uint8}}};
  std::optional<tensorshm::Sender> tx_;
  std::optional<tensorshm::Receiver> rx_;
};

struct alignas(4096) Counters {
  alignas(128) std::atomic<unsigned> written;
  alignas(128) std::atomic<unsigned> read;
};

/// The floor: fixed slots, and one counter for each side, which its stream writes.
class BareEnd {
 public:
  BareEnd(Gpu& gpu, const tensorshm::Store& store, const Link& link, Counters* counters)
      : gpu_(gpu), link_(link), counters_(*counters) {
    if (link.sends) {
      store
          .create(link.name, {{"slots", {{link.depth, frame_bytes}, tensorshm::DType::uint8}}},
                  {.device = tensorshm::Device::cuda(0), .writable = true, .transient = true})
          .commit();
    }
    slots_ = store.get(link.name, {tensorshm::Seconds(60), tensorshm::Access::write})["slots"];
    check(cuMemHostRegister(counters, sizeof *counters, CU_MEMHOSTREGISTER_DEVICEMAP));
    check(cuMemHostGetDevicePointer(&own_, link.sends ? &counters->written : &counters->read, 0));
  }

  void pass(unsigned number) {
    while (link_.sends ? number > counters_.read + link_.depth : number > counters_.written) {
    }
    void* frame = slots_.data<char>() + number % link_.depth * frame_bytes;
    link_.sends ? gpu_.fill(frame, number) : gpu_.inspect(frame, number);
    check(cuStreamWriteValue32(gpu_.stream, own_, number, 0));
  }

 private:
  Gpu& gpu_;
  Link link_;
  Counters& counters_;
  tensorshm::Tensor slots_;
  CUdeviceptr own_ = 0;
};

template <class End>
void stream_frames(const std::string& name, std::uint32_t depth, bool quick) {
  auto& counters = bench::shared<Counters>();
  bench::in_two_processes([&](bool sends) {
    Gpu gpu;
    End end(gpu, tensorshm::Store::connect(), {name, depth, sends}, &counters);
    bench::measure(sends ? "" : name, quick ? 2 : 200, quick ? 20 : 256,
                   [&](unsigned number) { end.pass(number); });
    gpu.finish();
  });
}

template <class End>
void time_round_trips(const std::string& name, bool quick) {
  auto& counters = bench::shared<std::array<Counters, 2>>();
  bench::in_two_processes([&](bool is_first) {
    Gpu gpu;
    const auto store = tensorshm::Store::connect();
    End there(gpu, store, {name + "/there", 2, is_first}, &counters[0]);
    End back(gpu, store, {name + "/back", 2, !is_first}, &counters[1]);
    bench::measure(is_first ? name : "", quick ? 5 : 3000, 1, [&](unsigned number) {
      there.pass(number);
      back.pass(number);
    });
    gpu.finish();
  });
}

}  // namespace

int main(int argc, char** /*argv*/) {
  try {
    const bool quick = argc > 1;
    for (const std::uint32_t depth : {8, 32}) {
      stream_frames<ChannelEnd>("ours_" + std::to_string(depth), depth, quick);
      stream_frames<BareEnd>("floor_" + std::to_string(depth), depth, quick);
    }
    time_round_trips<ChannelEnd>("ours_trip", quick);
    time_round_trips<BareEnd>("floor_trip", quick);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
