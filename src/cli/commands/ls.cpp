#include <unistd.h>

#include "cli/commands/commands.hpp"
#include "cli/terminal/cache_table.hpp"
#include "cli/terminal/channel_table.hpp"
#include "cli/terminal/entry_table.hpp"
#include "cli/terminal/group_table.hpp"
#include "cli/terminal/output.hpp"
#include "client/reports.hpp"
#include "core/text.hpp"
#include "store/listing.hpp"

namespace tensorshm::cli {

int run_ls(const Arguments& arguments) {
  std::vector<ListedVersion> versions;
  std::vector<ListedChannel> channels;
  std::vector<protocol::GroupReport> groups;
  std::vector<protocol::CacheReport> caches;
  try {
    const Store store = connect_to_running(arguments);
    channels = measure_channels(store, arguments.name);
    groups = list_reports<protocol::NextGroup>(*detail::Client::of(store), arguments.name);
    caches = list_caches(*detail::Client::of(store), arguments.name);
    versions = list_versions(store, arguments.name);
  } catch (const NotFound& no_daemon) {
    // With no daemon there are no entries, but a person may have meant another directory.
    if (::isatty(STDOUT_FILENO) != 0) print_error(no_daemon);
  }
  if (arguments.json) {
    Json document = Json::array();
    for (const ListedVersion& listed : versions) document.push_back(version_as_json(listed));
    for (const ListedChannel& listed : channels) document.push_back(channel_as_json(listed));
    for (const auto& report : groups) document.push_back(group_as_json(report));
    for (const auto& report : caches) document.push_back(cache_as_json(report));
    print_json(document);
    return 0;
  }
  const std::vector<Row> rows = versions_as_rows(versions);
  std::vector tables{rows, channels_as_rows(channels), groups_as_rows(groups),
                     caches_as_rows(caches)};
  std::erase_if(tables, [](const auto& table) { return table.size() == 1; });
  if (tables.empty()) print_table(rows);
  for (const std::vector<Row>& table : tables) {
    if (&table != tables.data()) fmt::print("\n");
    print_table(table);
  }
  return 0;
}

}  // namespace tensorshm::cli
