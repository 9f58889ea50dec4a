#include "ipc/handles.hpp"

#include <algorithm>
#include <cstring>

#include "backend/devices.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "memory/raw.hpp"
#include "memory/shared_table.hpp"
#include "memory/usage.hpp"

namespace tensorshm::ipc {
namespace {

/// What all of a handle's users on one device share.
struct OpenHandle {
  OpenHandle(Backend& backend, const RawHandle& raw) : mapping(backend, raw) {
    usage.gpus = {&backend};
  }
  RawMapping mapping;
  Usage usage;
};

class RawTensor final : public StreamUser {
 public:
  RawTensor(const std::shared_ptr<OpenHandle>& opened, const TensorSpec& spec)
      : StreamUser({opened, &opened->usage}),
        shape(spec.shape),
        strides(stored_strides(spec.shape, spec.strides)) {}
  bool writable() const noexcept override { return true; }

  const Dims shape;
  const Dims strides;
};

std::shared_ptr<OpenHandle> find_or_open(const RawHandle& raw, std::optional<Device> device) {
  if (raw == RawHandle{}) fail<InvalidArgument>("the handle is all zeros; it was never filled in");
  if (device && !device->is_gpu())
    fail<InvalidArgument>("a raw handle can be opened only on a GPU");
  Backend* const exporter = exporter_of(raw);
  Backend& backend =
      exporter != nullptr && !device ? *exporter : backend_for(device.value_or(Device::cuda()));
  // There is nothing to close, and whether the memory is still there is checked each time.
  if (exporter != nullptr) return std::make_shared<OpenHandle>(backend, raw);
  using Table = SharedTable<std::pair<RawHandle, Backend*>, OpenHandle>;
  return os::process_wide<Table>().find_or_make({raw, &backend}, [&] {
    return released_after_work(std::make_unique<OpenHandle>(backend, raw));
  });
}

std::string base64(const RawHandle& bytes) {
  constexpr std::string_view digits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (std::size_t bit = 0; bit < 8 * bytes.size(); bit += 6) {
    const std::size_t at = bit / 8;
    const unsigned pair = bytes[at] << 8U | (at + 1 < bytes.size() ? bytes[at + 1] : 0U);
    text += digits[pair >> (10 - bit % 8) & 63U];
  }
  text.resize(round_up(text.size(), 4), '=');
  return text;
}

}  // namespace

Handle export_handle(const TensorView& view) {
  const std::uint64_t bytes = checked_bytes(view);
  if (bytes == 0) fail<InvalidArgument>("an empty tensor has no memory to export");
  if (!is_row_major(view.shape, view.strides)) {
    fail<InvalidArgument>("a raw handle cannot carry the strides {}; make the tensor contiguous",
                          format_dims(view.strides));
  }
  Backend& backend = backend_for(view.device);
  const RawAllocation allocation = export_raw(backend, view.data);
  return {allocation.handle, offset_in(allocation, view.data, bytes), bytes, backend.device()};
}

RawHandle parse_handle(std::string_view bytes) {
  RawHandle raw{};
  // Since 2.5, PyTorch puts a version and a letter for the kind of memory in front.
  const bool from_pytorch =
      bytes.size() != raw.size() && bytes.size() > 2 && bytes[0] >= 1 && bytes[0] <= 3;
  if (from_pytorch && bytes[1] == 'e') {
    fail<Unsupported>(
        "the handle is of one of PyTorch's expandable segments, which have no raw handle; set "
        "expandable_segments:False in the exporter, or share through the store");
  }
  if (from_pytorch && bytes[1] == 'c' && bytes.size() == raw.size() + 2) bytes.remove_prefix(2);
  if (bytes.size() != raw.size()) {
    const char* hint = bytes.size() == 66
                           ? " and an unknown prefix"
                           : ". If Paddle made it, set "
                             "FLAGS_use_vmm_auto_growth_best_fit_allocator_v2=0 in the exporter";
    fail<InvalidArgument>("a raw handle has 64 bytes, or 66 in PyTorch's form; this one has {}{}",
                          bytes.size(), hint);
  }
  std::memcpy(raw.data(), bytes.data(), raw.size());
  return raw;
}

Tensor open(const Handle& handle, const TensorSpec& spec, std::optional<Device> device) {
  const std::uint64_t bytes = check_spec(spec);
  if (handle.offset % element_bytes(spec.dtype) != 0) {
    fail<InvalidArgument>("the offset {} is not aligned for {}; it counts bytes", handle.offset,
                          to_string(spec.dtype));
  }
  const std::shared_ptr<OpenHandle> opened = find_or_open(handle.raw, device);
  const std::uint64_t available = opened->mapping.range().size();
  if (handle.offset > available || bytes > available - handle.offset) {
    fail<InvalidArgument>("{} {} takes {} bytes at offset {}, but the allocation has only {}",
                          to_string(spec.dtype), format_dims(spec.shape), bytes, handle.offset,
                          available);
  }
  const auto owner = std::make_shared<RawTensor>(opened, spec);
  return detail::TensorOwner::make_tensor(owner, opened->mapping.range().data() + handle.offset,
                                          owner->shape, owner->strides, spec.dtype,
                                          opened->usage.gpus[0]->device());
}

std::uint64_t allocation_bytes(const RawHandle& raw) {
  return find_or_open(raw, std::nullopt)->mapping.range().size();
}

std::string triton_record(const Handle& handle) {
  return fmt::format(R"({{"raw_handle": {{"b64": "{}"}}, "device_id": {}, "byte_size": {}}})",
                     base64(handle.raw), std::max(handle.device.index, 0),
                     handle.offset + handle.nbytes);
}

}  // namespace tensorshm::ipc
