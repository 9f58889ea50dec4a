#include "daemon/memory/account.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace tensorshm::daemon {
namespace {

// With no limit, this only keeps the sum from overflowing.
constexpr std::uint64_t no_limit = 4 * max_memory_bytes;

std::uint64_t counted_bytes(const Region& region) {
  return region.is_foreign() ? 0 : std::min(region.bytes, max_memory_bytes);
}

/// Adds to `total` until the result is destroyed, and then calls `on_end`.
template <class OnEnd>
std::shared_ptr<const void> add_for_now(std::uint64_t& total, std::uint64_t bytes, OnEnd on_end) {
  total += bytes;
  return {&total, [&total, bytes, on_end](const void* /*same*/) {
            invariant(bytes <= total, "a device is credited only what it was charged");
            total -= bytes;
            on_end();
          }};
}

}  // namespace

std::string name_of(const DeviceKey& device) {
  return device == the_host ? "the host" : format_gpu_uuid(device.second);
}

std::optional<std::uint64_t> MemoryAccount::limit_of_each_gpu() const {
  std::optional<std::uint64_t> latest;
  for (const Limit& limit : limits_) {
    if (!limit.device_uuid) latest = limit.bytes;
  }
  return latest;
}

std::optional<std::uint64_t> MemoryAccount::limit_of(const DeviceKey& device) const {
  std::optional<std::uint64_t> latest = device == the_host ? std::nullopt : limit_of_each_gpu();
  for (const Limit& limit : limits_) {
    if (limit.kind == device.first && limit.device_uuid == device.second) latest = limit.bytes;
  }
  return latest;
}

std::uint64_t MemoryAccount::used_on(const DeviceKey& device,
                                     std::uint64_t more_overhead_bytes) const {
  const auto found = region_bytes_.find(device);
  const std::uint64_t overhead = device == the_host ? overhead_bytes_ + more_overhead_bytes : 0;
  return (found != region_bytes_.end() ? found->second : 0) + overhead -
         std::min(overhead, free_overhead_bytes);
}

void MemoryAccount::check_room(const Footprint& wanted) const {
  for (const auto& [device, demand] : demands_of(wanted)) {
    if (demand.is_short()) throw OutOfMemory(describe_shortage(device, demand.wanted_bytes));
  }
}

Demands MemoryAccount::demands_of(const Footprint& wanted) const {
  if (limit_of(the_host)) recount_();
  Demands demands = count_demands(wanted);
  if (std::ranges::none_of(demands | std::views::values, &Demand::is_short)) return demands;
  reclaim_();
  return count_demands(wanted);
}

Demands MemoryAccount::count_demands(const Footprint& wanted) const {
  std::map<DeviceKey, std::uint64_t> more{
      {the_host,
       used_on(the_host, std::min(wanted.overhead_bytes, max_memory_bytes)) - used_on(the_host)}};
  for (const Region& region : wanted.regions) {
    std::uint64_t& bytes = more[device_of(region)];
    if (!charges_.contains(region.id))
      bytes = std::min(bytes + counted_bytes(region), max_memory_bytes);
  }
  Demands demands;
  for (const auto& [device, bytes] : more) {
    const std::uint64_t room = limit_of(device).value_or(no_limit) - used_on(device);
    demands[device] = {static_cast<std::int64_t>(bytes), static_cast<std::int64_t>(room)};
  }
  const std::uint64_t overhead =
      overhead_bytes_ + std::min(wanted.overhead_bytes, max_memory_bytes);
  demands.at(the_host).overhead_bytes =
      static_cast<std::int64_t>(overhead - std::min(overhead, free_overhead_bytes));
  return demands;
}

std::string MemoryAccount::describe_shortage(const DeviceKey& device, std::uint64_t bytes) const {
  return fmt::format(
      "{} more would pass the daemon's limit of {} on {}, where it holds {}; `tensorshm top` "
      "shows what, old versions included",
      format_bytes(bytes), format_bytes(limit_of(device).value_or(no_limit)), name_of(device),
      format_bytes(used_on(device)));
}

MemoryAccount::Charge MemoryAccount::charge(const Footprint& footprint) {
  Charge parts{add_for_now(overhead_bytes_, footprint.overhead_bytes, [] {})};
  for (const Region& region : footprint.regions) {
    std::shared_ptr<const void> part = charges_[region.id].lock();
    if (!part) {
      charges_[region.id] = part =
          add_for_now(region_bytes_[device_of(region)], counted_bytes(region),
                      [this, id = region.id] { charges_.erase(id); });
    }
    parts.push_back(std::move(part));
  }
  return parts;
}

protocol::Usage::Reply MemoryAccount::usage() const {
  reclaim_();
  recount_();
  std::set<DeviceKey> devices{the_host};
  for (const auto& [device, bytes] : region_bytes_) {
    if (bytes != 0) devices.insert(device);
  }
  for (const Limit& limit : limits_) {
    if (limit.device_uuid) devices.emplace(limit.kind, *limit.device_uuid);
  }
  protocol::Usage::Reply usage{{}, limit_of_each_gpu()};
  for (const DeviceKey& device : devices)
    usage.devices.push_back({device.first, device.second, used_on(device), limit_of(device)});
  return usage;
}

}  // namespace tensorshm::daemon
