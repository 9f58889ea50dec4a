#include "cli/commands/commands.hpp"
#include "cli/terminal/output.hpp"

namespace tensorshm::cli {

int run_usage(const Arguments& arguments) {
  Json document = Json::object();
  std::vector<Row> rows{{"DEVICE", "USED", "EVICTABLE", "LIMIT"}};
  for (const auto& [device, it] : connect_to_running(arguments).usage()) {
    document[device] = {{"used_bytes", it.used_bytes},
                        {"evictable_bytes", it.evictable_bytes},
                        {"limit_bytes", or_null(it.limit_bytes)}};
    rows.push_back({device, format_bytes(it.used_bytes), format_bytes(it.evictable_bytes),
                    it.limit_bytes ? format_bytes(*it.limit_bytes) : "-"});
  }
  arguments.json ? print_json(document) : print_table(rows);
  return 0;
}

}  // namespace tensorshm::cli
