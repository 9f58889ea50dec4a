#include "backend/gpu/device.hpp"
#include "core/fail.hpp"

namespace tensorshm::gpu {
namespace {

std::string allocator_of(const PointerFacts& facts, std::string_view prefix) {
  if (facts.kind == PointerFacts::Kind::managed) return fmt::format("{}MallocManaged", prefix);
  if (facts.from_async_pool) {
    return fmt::format("{}MallocAsync (as with PyTorch's backend:cudaMallocAsync)", prefix);
  }
  return "the virtual memory API (as tensorshm's own does, and PyTorch's with expandable_segments, "
         "and a newer Paddle's unless FLAGS_use_vmm_auto_growth_best_fit_allocator_v2=0)";
}

class GpuRawHandles final : public Job<RawHandles> {
 public:
  using Job::Job;

  RawAllocation allocate(std::uint64_t bytes) override {
    const Scope scope(gpu_);
    void* base = nullptr;
    const Status status = calls_.allocate(bytes, base);
    if (calls_.classify(status) == Fault::out_of_memory) gpu_.fail_unless_free(bytes, true);
    calls_.check(status, "allocate GPU memory");
    try {
      return export_handle(base);
    } catch (const Unsupported&) {
      calls_.free(base);
      fail<Unsupported>(
          "{} can export neither virtual memory nor raw handles; {}use device='cpu'",
          to_string(gpu_.device()),
          gpu_.device().kind == DeviceKind::hip ? "set HSA_ENABLE_IPC_MODE_LEGACY=0, or " : "");
    } catch (...) {
      calls_.free(base);
      throw;
    }
  }

  void free(Range range) noexcept override {
    gpu_.clean_up([&] { calls_.free(range.data()); });
  }

  RawAllocation export_handle(const void* pointer) override {
    const Scope scope(gpu_);
    PointerFacts facts;
    calls_.check(calls_.inspect(pointer, facts), "inspect GPU memory");
    if (facts.kind < PointerFacts::Kind::device) {
      fail<InvalidArgument>("the data pointer is not in GPU memory");
    }
    RawAllocation allocation{{}, range_of(pointer), facts.id};
    const Status status = calls_.export_raw(allocation.range.data(), allocation.handle);
    if (const Fault fault = calls_.classify(status);
        fault == Fault::refused || fault == Fault::unsupported) {
      const char* prefix = calls_.vendor().prefix;
      fail<Unsupported>(
          "the memory comes from {}, and has no raw handle; allocate it with {}Malloc, or publish "
          "it "
          "with put(), from a tensorshm pool if it must not be copied{}",
          allocator_of(facts, prefix), prefix,
          gpu_.device().kind == DeviceKind::hip
              ? ". If hipMalloc made it, set HSA_ENABLE_IPC_MODE_LEGACY=0"
              : "");
    }
    gpu_.check_with_descriptors(status, "export a raw handle");
    return allocation;
  }

  Range open(const RawHandle& handle) override {
    const Scope scope(gpu_);
    void* base = nullptr;
    gpu_.check_with_descriptors(
        calls_.open_raw(handle, base),
        "open the raw handle, which needs its exporter alive, in another process, "
        "and on a GPU that this one can reach");
    try {
      return range_of(base);
    } catch (...) {
      calls_.close_raw(base);
      throw;
    }
  }

  void close(Range range) noexcept override {
    gpu_.clean_up([&] { calls_.close_raw(range.data()); });
  }

 private:
  Range range_of(const void* inside) const {
    void* base = nullptr;
    std::size_t bytes = 0;
    calls_.check(calls_.range_of(inside, base, bytes), "find an allocation's size");
    return {static_cast<std::byte*>(base), bytes};
  }
};

}  // namespace

std::unique_ptr<RawHandles> make_raw_handles(GpuDevice& gpu) {
  return std::make_unique<GpuRawHandles>(gpu);
}

}  // namespace tensorshm::gpu
