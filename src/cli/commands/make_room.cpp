#include "backend/devices.hpp"
#include "cli/commands/commands.hpp"
#include "core/limits.hpp"
#include "tiers/room.hpp"

namespace tensorshm::cli {

int run_make_room(const Arguments& arguments) {
  detail::Client client(running_daemon(arguments));
  make_room_on(client, backend_for(parse_device(arguments.device)), parse_size(arguments.size));
  return 0;
}

}  // namespace tensorshm::cli
