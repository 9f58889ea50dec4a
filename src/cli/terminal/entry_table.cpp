#include "cli/terminal/entry_table.hpp"

#include <fmt/format.h>

#include "core/text.hpp"

namespace tensorshm::cli {
namespace {

/// A daemon of the first release does not know it.
bool knows_last_use(const EntryInfo& info) {
  return info.last_used.time_since_epoch().count() != 0;
}

std::string describe_last_use(const EntryInfo& info) {
  if (!knows_last_use(info)) return "-";
  const auto age = std::chrono::system_clock::now() - info.last_used;
  const auto seconds =
      std::max<std::int64_t>(std::chrono::floor<std::chrono::seconds>(age).count(), 0);
  if (seconds < 120) return fmt::format("{} s ago", seconds);
  return seconds < 7200 ? fmt::format("{} min ago", seconds / 60)
                        : fmt::format("{} h ago", seconds / 3600);
}

}  // namespace

Json version_as_json(const ListedVersion& listed) {
  const EntryInfo& info = listed.info;
  Json holders = Json::array();
  for (const Holder& holder : info.holders) {
    holders.push_back({{"pid", holder.pid}, {"command", holder.command}});
  }
  const double last_used = Seconds(info.last_used.time_since_epoch()).count();
  return {{"name", info.name},
          {"kind", "entry"},
          {"version", info.version},
          {"current", listed.current},
          {"nbytes", info.nbytes},
          {"tensor_count", info.tensor_count},
          {"devices", info.devices},
          {"metadata", to_json(info.metadata)},
          {"holders", holders},
          {"evictable", info.evictable},
          {"last_used", knows_last_use(info) ? Json(last_used) : Json()},
          {"spares", info.spares},
          {"evicted_from", or_null(info.evicted_from)},
          {"evictions", listed.evictions}};
}

std::vector<Row> versions_as_rows(const std::vector<ListedVersion>& versions) {
  const bool with_tiers = has_tiers(versions);
  std::vector<Row> rows;
  const auto add = [&](Row row, const Row& tier) {
    if (with_tiers) row.insert(row.end() - 1, tier.begin(), tier.end());
    rows.push_back(std::move(row));
  };
  add({"NAME", "VERSION", "TENSORS", "SIZE", "DEVICE", "HOLDERS"}, tier_titles);
  for (const ListedVersion& listed : versions) {
    const EntryInfo& info = listed.info;
    add({info.name, fmt::format("{}{}", info.version, listed.current ? "" : " (old)"),
         std::to_string(info.tensor_count), format_bytes(info.nbytes), describe_place(info),
         describe_processes(info.holders)},
        tier_cells(listed));
  }
  return rows;
}

bool has_tiers(const std::vector<ListedVersion>& versions) {
  return std::ranges::any_of(
      versions, [](const auto& it) { return it.info.evictable || !it.info.spares.empty(); });
}

Row tier_cells(const ListedVersion& listed) {
  return {or_dash(listed.info.spares), describe_last_use(listed.info),
          listed.info.evictable ? std::to_string(listed.evictions) : "-"};
}

std::string describe_place(const EntryInfo& info) {
  return or_dash(info.devices, ",") +
         (info.evicted_from ? fmt::format(" (from {})", *info.evicted_from) : "");
}

}  // namespace tensorshm::cli
