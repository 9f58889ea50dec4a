#include "backend/driver.hpp"

#include <algorithm>
#include <array>

#include "backend/cuda/cuda.hpp"
#include "backend/gpu/host_flags.hpp"
#include "backend/hip/hip.hpp"
#include "core/fail.hpp"

namespace tensorshm::gpu {

Driver& Driver::of(DeviceKind kind) {
  static std::array<std::atomic<Driver*>, 2> drivers{};
  const bool is_hip = kind == DeviceKind::hip;
  std::atomic<Driver*>& loaded = drivers[is_hip ? 1 : 0];
  if (loaded.load(std::memory_order_acquire) == nullptr) {
    struct Loading {
      std::mutex mutex;
    };
    const std::lock_guard lock(os::process_wide<Loading>().mutex);
    if (loaded.load() == nullptr) loaded = new Driver(is_hip ? hip::open() : cuda::open());
  }
  Driver& driver = *loaded.load(std::memory_order_acquire);
  if (driver.stamp_.inherited()) throw_forked(driver.calls_->vendor().name);
  return driver;
}

Driver::Driver(std::unique_ptr<Calls> calls) : calls_(std::move(calls)) {
  // With these open in a child, a killed parent's kernels run on and its memory stays allocated.
  // The child can use neither vendor's. ROCm's memory also belongs to a render node.
  for (const char* files : {"/dev/nvidia", hip::device_file})
    os::drop_device_files_in_children(files);
  if (calls_->vendor().kind == DeviceKind::hip)
    os::drop_device_files_in_children("/dev/dri/renderD");
  stop_host_flags_at_exit();
  for (int index = 0; index < calls_->device_count(); ++index) {
    devices_.push_back(
        &owned_.emplace_back(std::make_unique<GpuDevice>(*calls_, index, devices_))->backend());
  }
  note_uuid_clashes();
}

void Driver::note_uuid_clashes() {
  for (Backend* one : devices_) {
    const auto twin = std::ranges::find_if(devices_, [one](const Backend* other) {
      return other != one && other->uuid() == one->uuid();
    });
    if (twin == devices_.end()) continue;
    one->note_uuid_clash(fmt::format(
        "{} and {} have the same UUID, {}, so processes cannot agree on which has the memory; "
        "leave only one of them in {}_VISIBLE_DEVICES",
        to_string(one->device()), to_string((*twin)->device()), spell(one->uuid()),
        calls_->vendor().name));
  }
}

std::string Driver::spell(const Id& uuid) const {
  const auto is_mig = [this](const Backend* gpu) { return calls_->is_mig(gpu->device().index); };
  const auto visible = std::ranges::find(devices_, uuid, &Backend::uuid);
  const bool as_mig = visible != devices_.end()
                          ? is_mig(*visible)
                          : may_be_mig_uuid(uuid) && std::ranges::any_of(devices_, is_mig);
  return as_mig ? format_mig_uuid(uuid) : format_gpu_uuid(uuid);
}

int Driver::index_of(StreamRef stream) const {
  if (number_of_stream(stream) <= per_thread_stream) return current_index();
  StreamHome home;
  calls_->check(calls_->home_of(stream, home), "find a stream's device");
  return home.device;
}

std::optional<int> Driver::index_of(const void* pointer) const {
  PointerFacts facts;
  calls_->check(calls_->inspect(pointer, facts), "find a pointer's device");
  if (facts.kind == PointerFacts::Kind::unknown) {
    fail<InvalidArgument>("the data pointer is not in memory that {} knows", calls_->vendor().name);
  }
  return facts.kind == PointerFacts::Kind::host ? std::nullopt : std::optional(facts.device);
}

}  // namespace tensorshm::gpu
