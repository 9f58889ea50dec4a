#include <fmt/ranges.h>

#include "cli/commands/commands.hpp"
#include "cli/terminal/cache_table.hpp"
#include "cli/terminal/output.hpp"
#include "client/account.hpp"

namespace tensorshm::cli {
namespace {

// A GPU's number would take its driver, which a health check must not wait for.
std::string name_of(const protocol::DeviceUsage& device) {
  return device.kind == DeviceKind::cpu ? "cpu" : format_gpu_uuid(device.device_uuid);
}

Json memory_as_json(const protocol::Usage::Reply& usage) {
  Json devices = Json::array();
  for (const protocol::DeviceUsage& device : usage.devices) {
    devices.push_back({{"device", name_of(device)},
                       {"used_bytes", device.used_bytes},
                       {"limit_bytes", or_null(device.limit_bytes)}});
  }
  return devices;
}

void add_memory_rows(const protocol::Usage::Reply& usage, std::vector<Row>& rows) {
  for (const protocol::DeviceUsage& device : usage.devices) {
    const std::string limit =
        device.limit_bytes ? "a limit of " + format_bytes(*device.limit_bytes) : "no limit";
    rows.push_back({"memory", fmt::format("{} on {}, with {}", format_bytes(device.used_bytes),
                                          name_of(device), limit)});
  }
  if (usage.limit_of_each_gpu) {
    rows.push_back({"memory", fmt::format("a limit of {} on each other GPU",
                                          format_bytes(*usage.limit_of_each_gpu))});
  }
}

}  // namespace

int run_status(const Arguments& arguments) {
  detail::Client client(running_daemon(arguments));
  const std::string directory = client.directory();
  protocol::Status::Reply status;
  protocol::Usage::Reply usage;
  std::size_t caches = 0;
  try {
    client.warm_up();
    status = client.call(protocol::Status{}).body;
    usage = ask_usage(client).value_or(usage);
    caches = list_caches(client, "").size();
  } catch (const NotFound&) {
    if (!arguments.json) throw;
    print_json({{"running", false}, {"directory", directory}, {"pids", Json::array()}});
    return 1;
  }
  if (arguments.json) {
    print_json({{"running", true},
                {"directory", directory},
                {"pids", status.pids},
                {"release", status.release},
                {"protocol", protocol::version},
                {"entries", status.entries},
                {"nbytes", status.nbytes},
                {"channels", status.channels},
                {"groups", status.groups},
                {"caches", caches},
                {"connections", status.clients},
                {"memory", memory_as_json(usage)},
                {"gpu_limit_bytes", or_null(usage.limit_of_each_gpu)},
                {"uptime_seconds", status.uptime_seconds}});
    return 0;
  }
  std::vector<Row> rows{
      {"directory", directory},
      {"daemon", fmt::format("running for {} s as processes {}, release {}", status.uptime_seconds,
                             fmt::join(status.pids, " and "), status.release)},
      {"entries", fmt::format("{} ({})", status.entries, format_bytes(status.nbytes))},
      {"channels", std::to_string(status.channels)},
      {"groups", std::to_string(status.groups)},
      {"caches", std::to_string(caches)},
      {"connections", std::to_string(status.clients)}};
  add_memory_rows(usage, rows);
  print_table(rows);
  return 0;
}

}  // namespace tensorshm::cli
