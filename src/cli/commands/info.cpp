#include "cli/commands/commands.hpp"
#include "cli/terminal/entry_table.hpp"

namespace tensorshm::cli {

int run_info(const Arguments& arguments) {
  const ListedVersion listed =
      find_listed(connect_to_find(arguments, arguments.name), arguments.name);
  if (arguments.json) {
    print_json(version_as_json(listed));
    return 0;
  }
  const EntryInfo& info = listed.info;
  const Row tier = tier_cells(listed);
  print_table({{"name", info.name},
               {"version", std::to_string(info.version)},
               {"tensors", fmt::format("{} ({})", info.tensor_count, format_bytes(info.nbytes))},
               {"device", describe_place(info)},
               {"spare", tier[0]},
               {"last use", tier[1]},
               {"evictable", info.evictable ? "yes" : "no"},
               {"evictions", tier[2]},
               {"holders", describe_processes(info.holders)}});
  return 0;
}

}  // namespace tensorshm::cli
