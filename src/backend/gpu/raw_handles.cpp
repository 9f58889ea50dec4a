#include "backend/gpu/device.hpp"
#include "core/fail.hpp"

namespace tensorshm::gpu {
namespace {

std::string allocator_of(const PointerFacts& facts, std::string_view prefix) {
  if (facts.kind == PointerFacts::Kind::managed) return fmt::format("{}MallocManaged", prefix);
  if (facts.from_async_pool) {
    return fmt::format("{}MallocAsync (as with PyTorch's backend:cudaMallocAsync)", prefix);
  }
  return "the virtual memory API (as PyTorch's expandable_segments and tensorshm's own do)";
}

}  // namespace

Backend::Range GpuDevice::range_of(const void* inside) const {
  void* base = nullptr;
  std::size_t bytes = 0;
  calls_.check(calls_.range_of(inside, base, bytes), "find an allocation's size");
  return {static_cast<std::byte*>(base), bytes};
}

RawAllocation GpuDevice::allocate_raw(std::uint64_t bytes) {
  const Scope scope(*this);
  void* base = nullptr;
  const Status status = calls_.allocate(bytes, base);
  if (calls_.classify(status) == Fault::out_of_memory) fail_unless_free(bytes, true);
  calls_.check(status, "allocate GPU memory");
  try {
    return export_raw(base);
  } catch (const Unsupported&) {
    calls_.free(base);
    fail<Unsupported>("{} can export neither virtual memory nor raw handles; {}use device='cpu'",
                      to_string(device()),
                      kind_ == DeviceKind::hip ? "set HSA_ENABLE_IPC_MODE_LEGACY=0, or " : "");
  } catch (...) {
    calls_.free(base);
    throw;
  }
}

void GpuDevice::free_raw(Range range) noexcept {
  clean_up([&] { calls_.free(range.data()); });
}

RawAllocation GpuDevice::export_raw(const void* pointer) {
  const Scope scope(*this);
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
        "the memory comes from {}, and has no raw handle; allocate it with {}Malloc, or publish it "
        "with put(), from a tensorshm pool if it must not be copied{}",
        allocator_of(facts, prefix), prefix,
        kind_ == DeviceKind::hip ? ". If hipMalloc made it, set HSA_ENABLE_IPC_MODE_LEGACY=0" : "");
  }
  check_with_descriptors(status, "export a raw handle");
  return allocation;
}

Backend::Range GpuDevice::open_raw(const RawHandle& handle) {
  const Scope scope(*this);
  void* base = nullptr;
  check_with_descriptors(calls_.open_raw(handle, base),
                         "open the raw handle, which needs its exporter alive, in another process, "
                         "and on a GPU that this one can reach");
  try {
    return range_of(base);
  } catch (...) {
    calls_.close_raw(base);
    throw;
  }
}

void GpuDevice::close_raw(Range range) noexcept {
  clean_up([&] { calls_.close_raw(range.data()); });
}

}  // namespace tensorshm::gpu
