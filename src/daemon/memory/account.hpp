#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "protocol/memory_messages.hpp"

namespace tensorshm::daemon {

/// The most that the store may hold on a device.
struct Limit {
  DeviceKind kind = DeviceKind::cpu;
  std::optional<Id> device_uuid{};  ///< Unset: each GPU that has no limit of its own.
  std::uint64_t bytes = 0;
  static auto fields(auto& self) { return std::tie(self.kind, self.device_uuid, self.bytes); }
};

/// The memory that one thing keeps alive.
struct Footprint {
  std::vector<Region> regions{};
  /// Host memory that has no tensors: manifests, control blocks, and rings' tables.
  std::uint64_t overhead_bytes = 0;
};

using DeviceKey = std::pair<DeviceKind, Id>;

inline constexpr DeviceKey the_host{DeviceKind::cpu, {}};

inline DeviceKey device_of(const Region& region) { return {region.kind, region.device_uuid}; }

/// What a request would add on one device, and what there is room for.
struct Demand {
  bool is_short() const { return wanted_bytes != 0 && wanted_bytes > room_bytes; }

  std::int64_t wanted_bytes = 0;
  std::int64_t room_bytes = 0;  ///< Negative past the limit.
  /// On the host: the overhead that would count, and that removing entries can therefore win back.
  std::int64_t overhead_bytes = 0;
  bool is_device_full = false;  ///< The room is what the device has free, not what a limit leaves.
};

/// It always has the host.
using Demands = std::map<DeviceKey, Demand>;

/// "the host", or a GPU's UUID.
std::string name_of(const DeviceKey& device);

/// Counts the store's memory on each device. It does no I/O.
class MemoryAccount {
 public:
  /// So much overhead is not counted, so that an entry can be as large as the host's limit.
  static constexpr std::uint64_t free_overhead_bytes = 1 << 20;

  /// Its memory counts for as long as any copy of it lives. It must not outlive the account.
  using Charge = std::vector<std::shared_ptr<const void>>;

  explicit MemoryAccount(std::vector<Limit> limits) : limits_(std::move(limits)) {}
  MemoryAccount(const MemoryAccount&) = delete;
  MemoryAccount& operator=(const MemoryAccount&) = delete;

  bool has_limits() const { return !limits_.empty(); }
  /// `reclaim` is to drop the charges of whatever is no longer in use. It runs before a refusal.
  void on_shortage(std::function<void()> reclaim) { reclaim_ = std::move(reclaim); }
  /// `recount` is to renew the charges of what grows by itself. It runs before the account is read.
  void on_reading(std::function<void()> recount) { recount_ = std::move(recount); }

  /// Throws OutOfMemory if it would pass a limit.
  void check_room(const Footprint& wanted) const;
  /// Each device's room is what its limit leaves.
  Demands demands_of(const Footprint& wanted) const;
  /// Why the limit refuses so many more bytes.
  std::string describe_shortage(const DeviceKey& device, std::uint64_t bytes) const;
  /// A region that is charged already counts once.
  Charge charge(const Footprint& footprint);
  protocol::Usage::Reply usage() const;

 private:
  Demands count_demands(const Footprint& wanted) const;
  std::uint64_t used_on(const DeviceKey& device, std::uint64_t more_overhead_bytes = 0) const;
  std::optional<std::uint64_t> limit_of(const DeviceKey& device) const;
  std::optional<std::uint64_t> limit_of_each_gpu() const;

  std::vector<Limit> limits_;
  std::function<void()> reclaim_ = [] {};
  std::function<void()> recount_ = [] {};
  std::map<DeviceKey, std::uint64_t> region_bytes_;
  std::uint64_t overhead_bytes_ = 0;
  std::map<Id, std::weak_ptr<const void>> charges_;
};

}  // namespace tensorshm::daemon
