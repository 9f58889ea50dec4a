#include "daemon/foreground.hpp"

#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "core/fail.hpp"
#include "os/socket.hpp"
#include "os/system_error.hpp"

namespace tensorshm::daemon {
namespace {

/// The last report, once every process of the daemon has let go of the socket.
std::optional<Report> await_daemon(const os::Fd& socket, const os::Fd& signals) {
  std::optional<Report> last;
  std::array<pollfd, 2> watched{{{socket.get(), POLLIN, 0}, {signals.get(), POLLIN, 0}}};
  // A request that the server left unread gives one error, and its last report comes after that.
  for (int hang_ups = 0; hang_ups < 2;) {
    ::poll(watched.data(), watched.size(), -1);
    if (watched[1].revents != 0) {
      os::send_packet(socket, "stop");
      watched[1].fd = -1;
    }
    const os::Packet packet = os::receive_packet(socket);
    if (packet.status == os::Packet::Status::ok) last = static_cast<Report>(packet.bytes[0]);
    if (packet.status == os::Packet::Status::hung_up) ++hang_ups;
  }
  return last;
}

}  // namespace

os::Fd catch_stop_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGTERM);
  ::sigaddset(&signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return os::checked_fd(::signalfd(-1, &signals, SFD_CLOEXEC), "catch signals");
}

int serve_in_foreground(ServeOptions options, const std::function<void()>& on_ready) {
  const os::Fd signals = catch_stop_signals();
  std::signal(SIGCHLD, SIG_IGN);  // In a container, every orphan becomes this process's child.
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0) {
    os::throw_errno("connect to the daemon");
  }
  const pid_t child = ::fork();
  if (child < 0) os::throw_errno("fork");
  ::close(ends[child == 0 ? 0 : 1]);
  if (child == 0) {
    options.foreground = os::share(os::Fd(ends[1]));
    // Also after an error, the foreground must not end before this has said why.
    static const os::SharedFd until_exit = options.foreground;
    serve(options, on_ready);
    return 0;
  }
  const std::optional<Report> last = await_daemon(os::Fd(ends[0]), signals);
  if (last == Report::serving)
    fail<PeerLost>("both of the daemon's processes were killed, and its names are lost");
  if (last == Report::displaced) {
    fail<Conflict>(
        "the daemon's files were deleted, and another daemon took its directory, without its names "
        "and limits; end that one with `tensorshm stop`, and serve again");
  }
  return last == Report::stopped ? 0 : 1;
}

}  // namespace tensorshm::daemon
