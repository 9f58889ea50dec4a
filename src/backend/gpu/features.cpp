// Finds out what a GPU can do, once, and where it must by trying.

#include "backend/event.hpp"
#include "backend/gpu/device.hpp"
#include "os/log.hpp"
#include "os/process.hpp"
#include "os/wait.hpp"

namespace tensorshm::gpu {
namespace {

/// Runs a function when it goes.
template <class Undo>
auto on_leaving(Undo undo) {
  return std::shared_ptr<void>(nullptr, [undo](void* /*nothing*/) { undo(); });
}

}  // namespace

GpuDevice::GpuDevice(Calls& calls, int index)
    : calls_(calls), kind_(calls.vendor().kind), index_(index) {
  calls_.check(calls_.uuid(index, uuid_), "read a GPU's UUID");
}

// Any other failure may pass, and must not settle the matter.
bool GpuDevice::is_offered(Status status, std::string_view action) const {
  const Fault fault = calls_.classify(status);
  if (fault == Fault::unsupported || fault == Fault::refused) return false;
  calls_.check(status, action);
  return true;
}

StreamRef GpuDevice::trial_stream() {
  if (trial_stream_ == StreamRef{}) trial_stream_ = create_stream();
  return trial_stream_;
}

bool GpuDevice::exports_memory() {
  if (exports_ == Answer::unknown) {
    if (stamp_.inherited()) throw_forked(calls_.vendor().name);
    const std::lock_guard lock(trial_mutex_);
    if (exports_ == Answer::unknown) exports_ = try_exporting() ? Answer::yes : Answer::no;
    os::log([&] {
      return to_string(device()) +
             (exports_ == Answer::yes ? " exports virtual memory" : " has only raw handles");
    });
  }
  return exports_ == Answer::yes;
}

// Bytes that are written through one mapping must show through an import of it.
bool GpuDevice::try_exporting() {
  constexpr std::string_view action = "try out the GPU's virtual memory";
  bool may = false;
  calls_.check(calls_.may_export(index_, may), action);
  if (!may) return false;
  const Scope scope(*this);
  std::size_t bytes = 0;
  Calls::Handle made = nullptr;
  Calls::Handle imported = nullptr;
  int fd = -1;
  const auto handles = on_leaving([&] {
    for (const Calls::Handle handle : {made, imported}) {
      if (handle != nullptr) calls_.release(handle);
    }
  });
  os::check_descriptors_left(action, 8);  // Running out of them would look like a refusal.
  if (!is_offered(calls_.granularity(index_, bytes), action) || bytes == 0) return false;
  const Status created = calls_.create(index_, bytes, made);
  if (calls_.classify(created) == Fault::out_of_memory) fail_unless_free(bytes, true);
  if (!is_offered(created, action)) return false;
  if (!is_offered(calls_.export_fd(made, fd), action)) return false;
  const os::Fd segment(fd);
  if (!is_offered(calls_.import_fd(fd, imported), action)) return false;

  void* base = nullptr;
  if (!is_offered(calls_.reserve(2 * bytes, base), action)) return false;
  const Range both(static_cast<std::byte*>(base), 2 * bytes);
  const auto addresses = on_leaving([&] { unreserve(both); });
  if (!is_offered(calls_.map(both.first(bytes), made), action)) return false;
  const auto first = on_leaving([&] { unmap(both.first(bytes)); });
  if (!is_offered(calls_.map(both.last(bytes), imported), action)) return false;
  const auto second = on_leaving([&] { unmap(both.last(bytes)); });
  if (!is_offered(calls_.set_access(index_, both, true), action)) return false;
  const Id written = os::random_id();
  Id seen{};
  copy(trial_stream(), both.data(), written.data(), written.size());
  copy(trial_stream(), seen.data(), both.data() + bytes, seen.size());
  Event copied(*this);
  copied.record(trial_stream());
  while (!copied.reached()) std::this_thread::yield();
  return seen == written;
}

FlagWaits GpuDevice::flag_waits() {
  if (flag_support() != FlagSupport::writes_and_waits) return FlagWaits::none;
  return calls_.vendor().waits_everywhere ? FlagWaits::everywhere : FlagWaits::in_side_streams;
}

GpuDevice::FlagSupport GpuDevice::flag_support() {
  if (flag_support_ == FlagSupport::unknown) {
    const Scope scope(*this);
    const std::lock_guard lock(trial_mutex_);
    if (flag_support_ == FlagSupport::unknown) flag_support_ = try_flags();
  }
  return flag_support_;
}

GpuDevice::FlagSupport GpuDevice::try_flags() {
  constexpr std::string_view action = "try out a stream's flags";
  if (trial_flags_ == nullptr) {
    // It stays registered, since undoing that would wait for the whole GPU.
    auto page = std::make_unique<FlagPage>();
    calls_.check(calls_.register_host(std::as_writable_bytes(std::span(page->words)), true),
                 action);
    trial_flags_ = std::move(page);
  }
  auto* const words = static_cast<std::uint32_t*>(flags_on_device(trial_flags_->words.data()));
  if (!is_offered(calls_.write_flag(trial_stream(), words, 1), action)) return FlagSupport::nothing;
  Event written(*this);
  written.record(trial_stream());
  // A GPU that is too busy to show it is taken at its word.
  const os::Deadline patience(std::chrono::milliseconds(100));
  if (os::poll_until(patience, [&] { return written.reached(); }) &&
      std::atomic_ref(trial_flags_->words[0]).load() != 1) {
    return FlagSupport::nothing;
  }
  return is_offered(calls_.await_flag(trial_stream(), words), action)
             ? FlagSupport::writes_and_waits
             : FlagSupport::writes;
}

}  // namespace tensorshm::gpu
