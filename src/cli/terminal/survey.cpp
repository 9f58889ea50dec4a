#include "cli/terminal/survey.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "backend/devices.hpp"
#include "client/account.hpp"
#include "client/reports.hpp"

namespace tensorshm::cli {
namespace {

std::vector<DeviceMemory> add_up_memory(const Survey& survey, const protocol::Usage::Reply& usage) {
  std::map<std::pair<DeviceKind, Id>, DeviceMemory> devices;
  const auto device_with = [&](const Region& region) -> DeviceMemory& {
    const auto [found, is_new] = devices.try_emplace({region.kind, region.device_uuid});
    if (is_new) found->second = {region, describe_device(region)};
    return found->second;
  };
  device_with({});

  std::set<Id> counted;
  const auto count = [&](const auto& versions, std::uint64_t DeviceMemory::* use) {
    for (const ListedVersion& listed : versions) {
      for (const Region& region : listed.regions) {
        if (!counted.insert(region.id).second) continue;
        device_with(region).*use += region.bytes;
        if (region.is_foreign()) device_with(region).foreign_bytes += region.bytes;
      }
    }
  };
  count(survey.entries, &DeviceMemory::entry_bytes);
  for (const ListedVersion& listed : survey.entries) {
    for (const Region& region : listed.spare) {
      counted.insert(region.id);  // One that is held is listed as an old version too.
      device_with(region).spare_bytes += region.bytes;
    }
  }
  count(survey.old_versions, &DeviceMemory::old_bytes);
  for (const ListedChannel& listed : survey.channels) {
    for (const Region& region : listed.report.regions) {
      device_with(region).channel_bytes += region.bytes;
    }
  }
  for (const protocol::CacheReport& cache : survey.caches)
    device_with(cache.arena).cache_bytes += cache.arena.bytes;
  for (const protocol::DeviceUsage& account : usage.devices) {
    DeviceMemory& device = device_with({.kind = account.kind, .device_uuid = account.device_uuid});
    device.other_bytes = account.used_bytes - std::min(account.used_bytes, device.counted_bytes());
    device.account = account;
  }

  std::vector<DeviceMemory> memory;
  for (auto& [key, device] : devices) memory.push_back(std::move(device));
  std::ranges::sort(memory, {}, &DeviceMemory::device);
  return memory;
}

}  // namespace

Survey take_survey(const Store& store, std::vector<ListedChannel> channels) {
  Survey survey;
  survey.status = detail::Client::of(store)->call(protocol::Status{}).body;
  survey.channels = std::move(channels);
  survey.groups = list_reports<protocol::NextGroup>(*detail::Client::of(store), "");
  survey.caches = list_caches(*detail::Client::of(store), "");
  for (ListedVersion& listed : list_versions(store, "")) {
    (listed.current ? survey.entries : survey.old_versions).push_back(std::move(listed));
  }
  survey.memory = add_up_memory(
      survey, ask_usage(*detail::Client::of(store)).value_or(protocol::Usage::Reply{}));
  return survey;
}

}  // namespace tensorshm::cli
