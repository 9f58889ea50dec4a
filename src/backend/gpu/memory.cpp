// Segments: virtual-memory allocations, exported as descriptors.

#include <fcntl.h>

#include <atomic>

#include "backend/event.hpp"
#include "backend/gpu/device.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "os/log.hpp"
#include "os/process.hpp"

namespace tensorshm::gpu {
namespace {

// AMD's own is 4 KiB, but smaller pages than this are slow there too.
constexpr std::size_t least_granularity_bytes = 2 << 20;

// A mapping or a descriptor keeps the allocation alive, so handles are held only briefly.
class AllocationHandle {
 public:
  explicit AllocationHandle(Calls& calls) : calls_(calls) {}
  AllocationHandle(const AllocationHandle&) = delete;
  AllocationHandle& operator=(const AllocationHandle&) = delete;
  ~AllocationHandle() {
    if (value != nullptr) calls_.release(value);
  }

  Calls::Handle value = nullptr;

 private:
  Calls& calls_;
};

/// Runs a function when it goes.
template <class Undo>
auto on_leaving(Undo undo) {
  return std::shared_ptr<void>(nullptr, [undo](void* /*nothing*/) { undo(); });
}

class GpuMemory final : public Job<Memory> {
 public:
  using Job::Job;

  std::uint64_t granularity_bytes() override {
    if (const std::uint64_t known = granularity_bytes_; known != 0) return known;
    std::size_t bytes = 0;
    if (can_export()) calls_.check(calls_.granularity(kind(), bytes), "find the GPU's page size");
    return granularity_bytes_ = std::max(bytes, least_granularity_bytes);
  }

  bool can_export() override {
    if (exports_ == Answer::unknown) {
      if (gpu_.is_inherited()) throw_forked(calls_.vendor().name);
      const std::lock_guard lock(gpu_.trial_mutex());
      try {
        if (exports_ == Answer::unknown) exports_ = try_exporting() ? Answer::yes : Answer::no;
      } catch (const OutOfMemory&) {
        // The driver's word must do until entries have given way. The next call tries again.
        return true;
      }
      os::log([&] {
        return to_string(gpu_.device()) +
               (exports_ == Answer::yes ? " exports virtual memory" : " has only raw handles");
      });
    }
    return exports_ == Answer::yes;
  }

  bool can_reach(Device peer) override {
    int can = 0;
    calls_.check(calls_.can_reach(index_, peer.index, can), "ask whether two GPUs are peers");
    return can != 0;
  }

  std::vector<Backend*> peers_in_use() override {
    std::vector<Backend*> found;
    for (const int peer : users().subspan(1)) {
      bool in_use = false;
      calls_.check(calls_.is_in_use(peer, in_use), "ask whether a GPU is in use");
      if (in_use) found.push_back(gpu_.all()[peer]);
    }
    return found;
  }

  // Finding it out segment by segment would, for a moment, take all memory from everybody else.
  void check_room(std::uint64_t bytes) override {
    if (bytes <= entry_segment_bytes) return;
    const Scope scope(gpu_);
    gpu_.fail_unless_free(bytes, false);
  }

  std::optional<std::uint64_t> free_bytes() override {
    const Scope scope(gpu_);
    std::size_t free = 0;
    std::size_t total = 0;
    calls_.check(calls_.memory_info(free, total), "ask how much GPU memory is free");
    return free;
  }

  Range reserve(std::uint64_t bytes) override {
    const Scope scope(gpu_);
    void* base = nullptr;
    if (const Status status = calls_.reserve(bytes, base); status != 0) {
      calls_.raise(status, fmt::format("reserve {} of GPU addresses", format_bytes(bytes)));
    }
    return {static_cast<std::byte*>(base), bytes};
  }

  void unreserve(Range range) noexcept override {
    gpu_.clean_up([&] { calls_.unreserve(range); });
  }

  os::Fd create(Range range) override {
    const Scope scope(gpu_);
    AllocationHandle handle(calls_);
    const Status status = calls_.create(kind(), range.size(), handle.value);
    if (calls_.classify(status) == Fault::out_of_memory) gpu_.fail_unless_free(range.size(), true);
    calls_.check(status, "allocate GPU memory");

    int fd = -1;
    gpu_.check_with_descriptors(calls_.export_fd(handle.value, fd), "export GPU memory");
    os::Fd segment(fd);
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    calls_.check(calls_.map(range, handle.value), "map GPU memory");
    return segment;
  }

  void map(Range range, const os::Fd& segment, Access /*access*/) override {
    const Scope scope(gpu_);
    AllocationHandle handle(calls_);
    gpu_.check_with_descriptors(calls_.import_fd(segment.get(), handle.value), "import GPU memory");
    calls_.check(calls_.map(range, handle.value), "map GPU memory");
  }

  void grant(Range whole, Access access) override {
    const Scope scope(gpu_);
    const bool writable = access == Access::write;
    const std::span<const int> devices = users();
    if (devices.size() > 1 && calls_.set_access(devices, whole, writable) == 0) return;
    calls_.check(calls_.set_access(devices.first(1), whole, writable),
                 "set the GPU's access to its memory");
    // A card takes only so many peers, and a group maps memory that not all of ours can reach.
    for (const int& peer : devices.subspan(1)) {
      const Status status = calls_.set_access({&peer, 1}, whole, writable);
      if (status == 0) continue;
      os::log([&] {
        return fmt::format("{} gets no access to a mapping of {}: {}",
                           to_string(gpu_.all()[peer]->device()), to_string(gpu_.device()),
                           calls_.describe(status));
      });
    }
  }

  void unmap(Range range) noexcept override {
    gpu_.clean_up([&] { calls_.unmap(range); });
  }

  void pin(Range range, Access access) override {
    const Scope scope(gpu_);
    const HostUse use = access == Access::write ? HostUse::copies : HostUse::reading;
    calls_.check(calls_.register_host(range, use), "pin host memory");
  }

  void unpin(Range range) noexcept override {
    gpu_.clean_up([&] { calls_.unregister_host(range.data()); });
  }

 private:
  enum class Answer : std::uint8_t { unknown, no, yes };

  AllocationKind kind() const { return {index_, for_rdma_}; }

  /// This device, and then those that can reach its memory.
  std::span<const int> users() {
    if (knows_users_) return users_;
    const std::lock_guard lock(users_mutex_);
    if (knows_users_) return users_;
    users_ = {index_};
    for (int other = 0; other < calls_.device_count(); ++other) {
      if (other == index_) continue;
      // With no answer it is taken for a peer, which at worst costs a refused grant.
      int can = 0;
      if (calls_.can_reach(other, index_, can) != 0 || can != 0) users_.push_back(other);
    }
    knows_users_ = true;
    return users_;
  }

  // A driver that declares RDMA may still refuse such memory, and the plain kind is better than
  // none.
  Status create_first(std::size_t bytes, Calls::Handle& out) {
    const Status status = calls_.create(kind(), bytes, out);
    const Fault fault = calls_.classify(status);
    if (!for_rdma_ || (fault != Fault::refused && fault != Fault::unsupported)) return status;
    for_rdma_ = false;
    return calls_.create(kind(), bytes, out);
  }

  // Bytes that are written through one mapping must show through an import of it.
  bool try_exporting() {
    constexpr std::string_view action = "try out the GPU's virtual memory";
    bool may = false;
    calls_.check(calls_.may_export(index_, may), action);
    if (!may) return false;
    calls_.check(calls_.may_offer_rdma(index_, for_rdma_), action);
    const Scope scope(gpu_);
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
    if (!gpu_.is_offered(calls_.granularity(kind(), bytes), action) || bytes == 0) return false;
    const Status created = create_first(bytes, made);
    if (calls_.classify(created) == Fault::out_of_memory) gpu_.fail_unless_free(bytes, true);
    if (!gpu_.is_offered(created, action)) return false;
    if (!gpu_.is_offered(calls_.export_fd(made, fd), action)) return false;
    const os::Fd segment(fd);
    if (!gpu_.is_offered(calls_.import_fd(fd, imported), action)) return false;

    void* base = nullptr;
    if (!gpu_.is_offered(calls_.reserve(2 * bytes, base), action)) return false;
    const Range both(static_cast<std::byte*>(base), 2 * bytes);
    const auto addresses = on_leaving([&] { unreserve(both); });
    if (!gpu_.is_offered(calls_.map(both.first(bytes), made), action)) return false;
    const auto first = on_leaving([&] { unmap(both.first(bytes)); });
    if (!gpu_.is_offered(calls_.map(both.last(bytes), imported), action)) return false;
    const auto second = on_leaving([&] { unmap(both.last(bytes)); });
    if (!gpu_.is_offered(calls_.set_access({&index_, 1}, both, true), action)) return false;
    const Id written = os::random_id();
    Id seen{};
    gpu_.backend().kernels().copy(gpu_.trial_stream(), both.data(), written.data(), written.size());
    gpu_.backend().kernels().copy(gpu_.trial_stream(), seen.data(), both.data() + bytes,
                                  seen.size());
    Event copied(gpu_.backend());
    copied.record(gpu_.trial_stream());
    while (!copied.reached()) std::this_thread::yield();
    return seen == written;
  }

  std::atomic<std::uint64_t> granularity_bytes_{0};
  std::atomic<Answer> exports_{Answer::unknown};
  bool for_rdma_ = false;  // Settled with exports_.
  std::mutex users_mutex_;
  std::atomic<bool> knows_users_{false};
  std::vector<int> users_;
};

}  // namespace

std::unique_ptr<Memory> make_memory(GpuDevice& gpu) { return std::make_unique<GpuMemory>(gpu); }

}  // namespace tensorshm::gpu
