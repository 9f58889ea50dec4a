#include "daemon/server/endpoint.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/text.hpp"
#include "os/socket.hpp"
#include "os/system_error.hpp"
#include "os/wait.hpp"
#include "protocol/frame.hpp"

namespace tensorshm::daemon {
namespace {

/// Zero if there is none.
std::uint64_t inode_of_socket(const os::Fd& directory) {
  struct stat status{};
  return ::fstatat(directory.get(), protocol::socket_name, &status, 0) == 0 ? status.st_ino : 0;
}

bool is_unlinked(const os::Fd& file) {
  struct stat status{};
  return ::fstat(file.get(), &status) != 0 || status.st_nlink == 0;
}

}  // namespace

Endpoint::Endpoint(os::EventLoop& events, ReplicatedState& state, Options options, Admit admit,
                   std::function<bool()> has_clients)
    : events_(events),
      state_(state),
      options_(std::move(options)),
      admit_(std::move(admit)),
      has_clients_(std::move(has_clients)),
      spare_(os::open_spare()),
      repair_timer_(events, [this] { repair(); }) {
  state.for_each<EndpointRecord>([this](const auto&, const auto& record, const auto& fds) {
    socket_inode_ = record.socket_inode;
    directory_ = fds.at(0);
    lock_ = fds.at(1);
    in_use_mark_ = fds.at(2);
    listener_.emplace(events_, fds.at(3), [this] { accept(); });
  });
  if (!listener_) claim();
  watch_files();
  repair();
}

// The standby has the listener too, so clients that come while there is no server just wait.
void Endpoint::save() {
  state_.put({}, EndpointRecord{socket_inode_},
             {directory_, lock_, in_use_mark_, listener_->shared_fd()});
}

void Endpoint::claim() {
  const std::filesystem::path& directory = options_.directory;
  protocol::Directory opened = protocol::open_directory(directory, true);
  if (opened.owner != ::geteuid()) {
    fail<PermissionDenied>("only user {}, who owns {}, can run its daemon", opened.owner,
                           quote(directory.native()));
  }
  directory_ = os::share(std::move(opened.fd));
  if (!try_to_lock()) {
    fail<Conflict>("a daemon already serves {}; `tensorshm stop` ends it",
                   quote(directory.native()));
  }
  // systemd's cleaner of /tmp passes over a directory that is locked.
  in_use_mark_ = os::share(os::checked_fd(::open(directory_->path().c_str(), O_RDONLY | O_CLOEXEC),
                                          "open the directory"));
  ::flock(in_use_mark_->get(), LOCK_SH | LOCK_NB);
  // The setgid bit tells members that the directory is shared on purpose.
  if (const std::string path = directory_->path();
      options_.group && (::chown(path.c_str(), static_cast<uid_t>(-1), *options_.group) != 0 ||
                         ::chmod(path.c_str(), 02750) != 0)) {
    os::throw_errno("share the directory with the group");
  }
  listen();
}

void Endpoint::watch_files() {
  // A user has few inotify instances. Without one, a deleted file merely goes unnoticed.
  os::Fd inotify(::inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
  if (inotify &&
      ::inotify_add_watch(inotify.get(), lock_->path().c_str(), IN_ATTRIB | IN_OPEN) >= 0) {
    ::inotify_add_watch(inotify.get(), directory_->path().c_str(), IN_DELETE | IN_MOVED_FROM);
    files_watch_.emplace(events_, std::move(inotify), [this] { on_file_events(); });
  }
}

Endpoint::~Endpoint() {
  if (orphaned_) return;
  ::unlinkat(directory_->get(), protocol::socket_name, 0);
  if (!is_provisional_) return;
  ::unlinkat(directory_->get(), protocol::lock_name, 0);
  ::rmdir(options_.directory.c_str());
}

void Endpoint::mark_limits(bool has_limits) const {
  if (has_limits) {
    ::mknodat(directory_->get(), protocol::limits_mark_name, S_IFREG | 0600, 0);
  } else {
    ::unlinkat(directory_->get(), protocol::limits_mark_name, 0);
  }
}

bool Endpoint::try_to_lock() {
  // The file goes only with its directory: two daemons could else each lock a different one.
  lock_ = os::share(os::checked_fd(::openat(directory_->get(), protocol::lock_name,
                                            O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600),
                                   "open the daemon's lock file"));
  if (::flock(lock_->get(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) os::throw_errno("lock the directory");
  is_displaced_ = true;
  return false;
}

void Endpoint::listen() {
  const int folder = directory_->get();
  ::unlinkat(folder, protocol::socket_name, 0);
  listener_.emplace(events_, os::listen_at(*directory_, protocol::socket_name),
                    [this] { accept(); });
  socket_inode_ = inode_of_socket(*directory_);
  save();
  if (::fchmodat(folder, protocol::socket_name, options_.group ? 0660 : 0600, 0) != 0) {
    os::throw_errno("set the socket's permissions");
  }
}

void Endpoint::accept() {
  const auto next = [this] {
    return os::Fd(::accept4(listener_->fd().get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  os::Fd socket = next();
  const bool exhausted = !socket && (errno == EMFILE || errno == ENFILE);
  try {
    if (exhausted) {
      spare_ = {};
      socket = next();
      os::throw_errno("have the daemon take another client", EMFILE);
    }
    if (!socket) return;
    const std::optional<Error> refusal = refusal_for(socket);
    admit_(socket, refusal);
    is_provisional_ = false;
  } catch (const Error& error) {
    // Closing with the hello unread would reset the connection, and the reason with it.
    if (socket && os::poll_readable(socket.get(), os::Deadline(std::chrono::milliseconds(5)))) {
      os::receive_packet(socket);
      os::send_packet(socket, protocol::encode({}, protocol::Failure{error.code(), error.what()}));
    }
  }
  if (exhausted) {
    socket = {};
    spare_ = os::open_spare();
  }
}

std::optional<Error> Endpoint::refusal_for(const os::Fd& socket) const {
  const os::Credentials peer = os::peer_credentials(socket);
  if (peer.uid == ::geteuid() ||
      (options_.group && std::ranges::count(peer.groups, *options_.group) != 0)) {
    return std::nullopt;
  }
  return Error(ErrorCode::permission_denied,
               fmt::format("user {} may not use the daemon of user {}; its owner can allow a group "
                           "with `tensorshm serve --group`",
                           peer.uid, ::geteuid()));
}

// A client that finds no socket starts a daemon, which opens the lock file, and so need not wait.
void Endpoint::on_file_events() {
  alignas(inotify_event) std::array<char, 4096> events{};
  const ssize_t size = ::read(files_watch_->fd().get(), events.data(), events.size());
  std::uint32_t kinds = 0;
  for (ssize_t at = 0; at < size;) {
    const auto& event = *reinterpret_cast<const inotify_event*>(&events[at]);
    kinds |= event.mask;
    at += static_cast<ssize_t>(sizeof event + event.len);
  }
  if ((kinds & IN_OPEN) != 0 && !is_unlinked(*lock_)) return repair();
  // Making a file again at once would get in the way of `rm -r`.
  repair_timer_.start(std::chrono::milliseconds(300));
}

// If its parent has gone too, somebody is clearing up after a whole job.
bool Endpoint::make_directory_again() {
  std::error_code ignored;
  if (!(options_.is_supervised || has_clients_()) ||
      !std::filesystem::exists(options_.directory.parent_path(), ignored)) {
    return false;
  }
  try {
    claim();
  } catch (const Error&) {
    return false;
  }
  is_provisional_ = !options_.is_supervised;
  return true;
}

void Endpoint::repair() {
  if (orphaned_) return;
  try {
    if (is_unlinked(*lock_)) {
      orphaned_ = is_unlinked(*directory_) ? !make_directory_again() : !try_to_lock();
      if (orphaned_) return;
      save();
      watch_files();
    }
    // Another one is from a server that died before the standby had it.
    if (inode_of_socket(*directory_) != socket_inode_) listen();
    mark_limits(options_.has_limits);
  } catch (const NotFound&) {
    orphaned_ = true;
  } catch (const Error&) {
    // The clients that are connected go on, and the next one to fail brings another try.
  }
}

}  // namespace tensorshm::daemon
