#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "cli/commands/commands.hpp"
#include "cli/terminal/entry_table.hpp"
#include "cli/terminal/fitted_table.hpp"
#include "cli/terminal/group_table.hpp"
#include "cli/terminal/memory_bars.hpp"
#include "cli/terminal/screen.hpp"
#include "cli/terminal/survey.hpp"
#include "protocol/directory.hpp"

namespace tensorshm::cli {
namespace {

using Lines = std::vector<std::string>;

/// The largest first, since a screen may not have room for all.
FittedTable version_table(const std::vector<ListedVersion>& versions, bool current) {
  using enum FittedTable::Kind;
  FittedTable table{{{current ? "ENTRY" : "OLD VERSION OF", name},
                     {"VERSION", number, 2},
                     {"TENSORS", number, 5},
                     {"SIZE"},
                     {"DEVICE", text, 3},
                     {current ? "HOLDERS" : "PINNED BY", text, current ? 1 : 0}}};
  const bool with_tiers = has_tiers(versions);
  for (std::size_t i = 0; with_tiers && i < tier_titles.size(); ++i)
    table.columns.insert(table.columns.end() - 1, {tier_titles[i], i == 0 ? text : number, 4});
  std::vector<const ListedVersion*> order;
  for (const ListedVersion& listed : versions) order.push_back(&listed);
  std::ranges::stable_sort(order, std::greater(), [](auto* it) { return it->info.nbytes; });
  for (const ListedVersion* listed : order) {
    const EntryInfo& info = listed->info;
    Row& row = table.rows.emplace_back(Row{info.name, std::to_string(info.version),
                                           std::to_string(info.tensor_count),
                                           format_bytes(info.nbytes), describe_place(info)});
    if (with_tiers) std::ranges::move(tier_cells(*listed), std::back_inserter(row));
    row.push_back(describe_processes(info.holders));
  }
  return table;
}

FittedTable rate_table(const std::vector<ListedChannel>& channels) {
  using enum FittedTable::Kind;
  FittedTable table{{{"CHANNEL", name},
                     {"MSG/S"},
                     {"BYTES/S", number, 2},
                     {"WAITING", number, 1},
                     {"DROPPED", number, 4},
                     {"LOST", number, 7},
                     {"DEVICE", text, 5},
                     {"SENDERS", text, 6},
                     {"RECEIVERS", text, 3}}};
  for (const auto& [report, messages_per_second, bytes_per_second] : channels) {
    table.rows.push_back({report.name, fmt::format("{:.0f}", messages_per_second),
                          format_bytes(static_cast<std::uint64_t>(bytes_per_second)),
                          fmt::format("{} of {}", report.waiting, report.depth),
                          std::to_string(report.dropped), std::to_string(report.lost),
                          or_dash(devices_of(report)), or_dash(describe_members(report, true)),
                          or_dash(describe_members(report, false))});
  }
  return table;
}

FittedTable rank_table(const std::vector<protocol::GroupReport>& groups) {
  using enum FittedTable::Kind;
  FittedTable table{{{"GROUP", name}, {"JOINED"}, {"DEVICE", text, 2}, {"RANKS", text, 1}}};
  const std::vector<Row> rows = groups_as_rows(groups);
  table.rows.assign(rows.begin() + 1, rows.end());
  return table;
}

FittedTable hit_table(const std::vector<protocol::CacheReport>& caches) {
  using enum FittedTable::Kind;
  FittedTable table{{{"CACHE", name},
                     {"BLOCKS", number, 2},
                     {"SIZE", number, 1},
                     {"HIT RATE"},
                     {"EVICTIONS", number, 4},
                     {"DEVICE", text, 5},
                     {"HOLDERS", text, 3}}};
  const std::vector<Row> rows = caches_as_rows(caches);
  table.rows.assign(rows.begin() + 1, rows.end());
  return table;
}

/// Gives each section the lines that it wants, or else an equal share of what the shorter leave.
std::vector<std::size_t> share_lines(const std::vector<std::size_t>& wanted, std::size_t left) {
  std::vector<std::size_t> given(wanted.size());
  // A section needs an empty line, its titles and a row to be worth having.
  constexpr std::size_t least = 3;
  for (std::size_t step = least; given != wanted && left >= step; step = 1) {
    const std::size_t before = left;
    for (std::size_t i = 0; i < wanted.size() && left >= step; ++i) {
      if (given[i] == wanted[i] || (given[i] == 0 && step != least)) continue;
      given[i] += step;
      left -= step;
    }
    if (left == before) break;
  }
  return given;
}

Lines draw_frame(const Survey& survey, const std::string& directory, ScreenSize size, bool styled) {
  const std::uint64_t up = survey.status.uptime_seconds;
  Lines frame{fit_text(fmt::format("up {}:{:02}:{:02}, connections: {}, directory: {}", up / 3600,
                                   up / 60 % 60, up % 60, survey.status.clients, directory),
                       size.columns)};
  std::vector tables{version_table(survey.entries, true), version_table(survey.old_versions, false),
                     rate_table(survey.channels), rank_table(survey.groups),
                     hit_table(survey.caches)};
  std::erase_if(tables, [](const FittedTable& table) { return table.rows.empty(); });
  std::vector wanted{survey.memory.size() + 2};
  for (const FittedTable& table : tables) wanted.push_back(table.rows.size() + 2);
  const std::vector<std::size_t> given = share_lines(wanted, size.rows - 1);
  for (std::size_t i = 0; i < given.size() && given[i] != 0; ++i) {
    Lines section = i == 0 ? draw_memory_bars(survey.memory, size.columns, given[i] - 1, styled)
                           : tables[i - 1].lines(size.columns, given[i] - 1);
    if (styled) section[0] = fmt::format("\x1b[1m{}\x1b[0m", section[0]);
    frame.emplace_back();
    frame.insert(frame.end(), section.begin(), section.end());
  }
  return frame;
}

void watch_store(const Arguments& arguments, const std::string& directory) {
  const char* no_colour = std::getenv("NO_COLOR");
  const bool styled = no_colour == nullptr || *no_colour == 0;
  Screen screen;
  ChannelMeter meter;
  for (bool is_first = true;; is_first = false) {
    const os::Clock::time_point start = os::Clock::now();
    std::optional<Survey> survey;
    std::string trouble;
    try {
      const Store store = connect_to_running(arguments);
      survey = take_survey(store, is_first ? meter.measure(store, "") : meter.read(store, ""));
    } catch (const NotFound&) {
      trouble = "waiting for a daemon in " + directory;
    } catch (const Error& error) {
      if (is_first) throw;
      trouble = error.what();
    }
    // With very many entries it looks less often, so that it never keeps the daemon busy.
    const os::Deadline next(
        std::clamp<Seconds>(4 * (os::Clock::now() - start), Seconds(1), Seconds(10)));
    do {
      const ScreenSize size = screen.size();
      screen.show(survey ? draw_frame(*survey, directory, size, styled)
                         : Lines{fit_text(trouble, size.columns)},
                  size.rows);
      if (screen.wait_for_quit(next)) return;
    } while (!next.passed());
  }
}

}  // namespace

int run_top(const Arguments& arguments) {
  const std::string directory = protocol::resolve_directory(arguments.directory);
  if (Screen::is_available()) {
    watch_store(arguments, directory);
    return 0;
  }
  const Store store = connect_to_running(arguments);
  const Survey survey = take_survey(store, measure_channels(store, ""));
  constexpr std::size_t no_limit = 1 << 30;
  fmt::print("{}\n", fmt::join(draw_frame(survey, directory, {no_limit, no_limit}, false), "\n"));
  return 0;
}

}  // namespace tensorshm::cli
