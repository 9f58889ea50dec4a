#include "cli/terminal/memory_bars.hpp"

#include <fmt/format.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/terminal/fitted_table.hpp"
#include "core/text.hpp"

namespace tensorshm::cli {
namespace {

/// Each use has a mark of its own, so that a bar reads without colours too.
struct BarPart {
  std::uint64_t DeviceMemory::* bytes;
  const char* title;
  char mark;
  int colour;
  bool is_always_shown = true;
};
constexpr std::array<BarPart, 6> bar_parts{{{&DeviceMemory::entry_bytes, "ENTRIES", '#', 32},
                                            {&DeviceMemory::spare_bytes, "SPARES", '~', 34, false},
                                            {&DeviceMemory::old_bytes, "OLD", '!', 31},
                                            {&DeviceMemory::channel_bytes, "CHANNELS", '=', 36},
                                            {&DeviceMemory::cache_bytes, "CACHES", '%', 35, false},
                                            {&DeviceMemory::other_bytes, "OTHER", '+', 33, false}}};

/// All of the device's memory, or 0 if that is not known.
std::uint64_t size_of_device(const Region& region) {
  struct sysinfo host{};
  if (region.kind != DeviceKind::cpu || ::sysinfo(&host) != 0) return 0;
  return std::uint64_t{host.totalram} * host.mem_unit;
}

/// Each part that has any bytes gets a mark, so `width` is at least the number of parts.
std::string draw_bar(const DeviceMemory& memory, std::uint64_t full_bytes, std::size_t width,
                     bool coloured) {
  const auto is_used = [&](const BarPart& part) { return memory.*part.bytes != 0; };
  auto parts_left = static_cast<std::size_t>(std::ranges::count_if(bar_parts, is_used));
  std::string bar;
  std::size_t filled = 0;
  double share = 0;
  for (const BarPart& part : bar_parts) {
    if (!is_used(part)) continue;
    share += static_cast<double>(memory.*part.bytes) /
             static_cast<double>(std::max(full_bytes, memory.used_bytes()));
    const auto exact = static_cast<std::size_t>(std::lround(share * static_cast<double>(width)));
    const std::size_t end = std::clamp(exact, filled + 1, width - --parts_left);
    const std::string marks(end - filled, part.mark);
    filled = end;
    bar += coloured ? fmt::format("\x1b[{}m{}\x1b[0m", part.colour, marks) : marks;
  }
  return fmt::format("[{}{}]", bar, std::string(width - filled, ' '));
}

}  // namespace

std::vector<std::string> draw_memory_bars(const std::vector<DeviceMemory>& devices,
                                          std::size_t width, std::size_t most_lines,
                                          bool coloured) {
  using enum FittedTable::Kind;
  FittedTable table{{{"DEVICE", text}}};
  const bool has_limit = std::ranges::any_of(
      devices, [](const DeviceMemory& it) { return it.account.limit_bytes.has_value(); });
  std::vector<BarPart> parts;
  std::ranges::copy_if(bar_parts, std::back_inserter(parts), [&](const BarPart& part) {
    return part.is_always_shown || std::ranges::any_of(devices, part.bytes);
  });
  for (const BarPart& part : parts) {
    table.columns.push_back({fmt::format("{} {}", part.mark, part.title), number, 2});
  }
  table.columns.push_back({"USED"});
  if (has_limit) table.columns.push_back({"LIMIT"});
  table.columns.push_back({"OF", number, 1});
  std::vector<std::uint64_t> sizes;
  std::uint64_t fullest_bytes = 0;  // It stands in for a size that is not known.
  for (const DeviceMemory& memory : devices) {
    const std::uint64_t size_bytes = size_of_device(memory.sample);
    if (sizes.emplace_back(memory.account.limit_bytes.value_or(size_bytes)) == 0)
      fullest_bytes = std::max(fullest_bytes, memory.used_bytes());
    Row& row = table.rows.emplace_back(Row{memory.device});
    for (const BarPart& part : parts) row.push_back(format_bytes(memory.*part.bytes));
    row.push_back(format_bytes(memory.used_bytes()));
    if (has_limit)
      row.push_back(memory.account.limit_bytes ? format_bytes(*memory.account.limit_bytes) : "-");
    row.push_back(size_bytes == 0 ? "-" : format_bytes(size_bytes));
  }

  // The last column is aligned right and all is ASCII, so the lines are equally long.
  constexpr std::size_t around_bar = 4;
  constexpr std::size_t least_bar = 12;
  constexpr std::size_t most_bar = 60;
  if (width < 2 * (around_bar + least_bar)) return table.lines(width, most_lines);
  std::vector<std::string> lines = table.lines(width - around_bar - least_bar, most_lines);
  const std::size_t not_devices = lines.size() > devices.size() ? 1 : 2;
  for (std::size_t i = 0; i + not_devices < lines.size(); ++i) {
    const std::size_t bar_width = std::min(width - around_bar - lines[0].size(), most_bar);
    lines[i + 1] +=
        "  " + draw_bar(devices[i], sizes[i] != 0 ? sizes[i] : fullest_bytes, bar_width, coloured);
  }
  return lines;
}

}  // namespace tensorshm::cli
