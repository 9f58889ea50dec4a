#include "cli/commands/commands.hpp"

namespace tensorshm::cli {

int run_move(const Arguments& arguments) {
  connect_to_find(arguments, arguments.name)
      .move(arguments.name, parse_device(arguments.device), {arguments.keep});
  return 0;
}

}  // namespace tensorshm::cli
