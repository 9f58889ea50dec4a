#include <unistd.h>

#include "cli/commands/commands.hpp"
#include "client/client.hpp"

namespace tensorshm::cli {
namespace {

/// Nothing if the connection was lost first.
template <class Request>
std::optional<typename Request::Reply> ask(Connection& connection, const Request& request,
                                           const os::Deadline& deadline) {
  const auto answer = connection.exchange(protocol::encode({request.type}, request), {}, deadline);
  if (answer.status != Connection::Answer::Status::ok) return std::nullopt;
  return decode_reply<typename Request::Reply>(answer.packet);
}

void stop(detail::Client& client, bool force) {
  const os::Deadline deadline(std::chrono::seconds(120));
  // A server that dies while it stops is started again. A new daemon is not the one that was meant.
  for (std::optional<Id> meant; !deadline.passed();) {
    std::optional<Connection> connection;
    try {
      connection = client.connect();
    } catch (const NotFound&) {
      return;
    }
    const auto status = ask(*connection, protocol::Status{}, deadline);
    if (!status) continue;
    if (meant.value_or(status->daemon) != status->daemon) return;
    meant = status->daemon;
    ask(*connection, protocol::Stop{force}, deadline);
    connection->wait_for_hang_up(deadline);
  }
  fail<Timeout>("the daemon in {} has not stopped", quote(client.directory().native()));
}

}  // namespace

int run_stop(const Arguments& arguments) {
  detail::Client client(running_daemon(arguments));
  stop(client, arguments.force);
  // A daemon that is told to stop does this itself, but this one may have been killed.
  const protocol::Directory directory = protocol::open_directory(client.directory(), false);
  if (directory.fd && !os::connect_at(directory.fd, protocol::socket_name))
    ::unlinkat(directory.fd.get(), protocol::limits_mark_name, 0);
  return 0;
}

}  // namespace tensorshm::cli
