#include "cli/terminal/cache_table.hpp"

#include "backend/devices.hpp"
#include "client/reports.hpp"
#include "core/text.hpp"

namespace tensorshm::cli {
namespace {

/// Nothing before the first lookup.
std::optional<double> hit_rate(const protocol::CacheReport& cache) {
  const double lookups = static_cast<double>(cache.hits) + static_cast<double>(cache.misses);
  return lookups != 0 ? std::optional(static_cast<double>(cache.hits) / lookups) : std::nullopt;
}

}  // namespace

std::vector<protocol::CacheReport> list_caches(detail::Client& client, std::string_view prefix) {
  try {
    return list_reports<protocol::NextCache>(client, prefix);
  } catch (const Unsupported&) {
    return {};
  }
}

Json cache_as_json(const protocol::CacheReport& cache) {
  Json holders = Json::array();
  for (const auto& [pid, command] : cache.members)
    holders.push_back({{"pid", pid}, {"command", command}});
  return {{"name", cache.name},
          {"kind", "cache"},
          {"nbytes", cache.capacity_blocks * cache.block_bytes},
          {"block_bytes", cache.block_bytes},
          {"blocks", cache.blocks},
          {"capacity_blocks", cache.capacity_blocks},
          {"hits", cache.hits},
          {"misses", cache.misses},
          {"hit_rate", or_null(hit_rate(cache))},
          {"evictions", cache.evictions},
          {"devices", {describe_device(cache.arena)}},
          {"holders", holders}};
}

std::vector<Row> caches_as_rows(const std::vector<protocol::CacheReport>& caches) {
  std::vector<Row> rows{{"CACHE", "BLOCKS", "SIZE", "HIT RATE", "EVICTIONS", "DEVICE", "HOLDERS"}};
  for (const protocol::CacheReport& cache : caches) {
    std::vector<Holder> holders;
    for (const auto& [pid, command] : cache.members) holders.push_back({pid, command});
    const std::optional<double> rate = hit_rate(cache);
    rows.push_back({cache.name, fmt::format("{} of {}", cache.blocks, cache.capacity_blocks),
                    format_bytes(cache.capacity_blocks * cache.block_bytes),
                    rate ? fmt::format("{:.1f}%", 100 * *rate) : "-",
                    std::to_string(cache.evictions), describe_device(cache.arena),
                    describe_processes(holders)});
  }
  return rows;
}

}  // namespace tensorshm::cli
