#include "client/client.hpp"

#include <unistd.h>

#include "client/autostart.hpp"
#include "core/text.hpp"
#include "os/log.hpp"
#include "os/process.hpp"

namespace tensorshm {

using namespace std::chrono_literals;
using AnswerStatus = Connection::Answer::Status;

Identity::Identity() : id_(os::random_id()) {}

const os::Fd& Identity::liveness_pipe() {
  const std::lock_guard lock(mutex_);
  if (!liveness_pipe_) liveness_pipe_.emplace();
  return liveness_pipe_->watched;
}

namespace detail {

Client::Client(const ConnectOptions& options)
    : directory_(protocol::resolve_directory(options.directory)), autostart_(options.autostart) {}

void Client::warm_up() { give_back(connect()); }

void Client::close() noexcept {
  closed_ = true;
  Pool& pool = pool_.get();
  const std::lock_guard lock(pool.mutex);
  pool.idle.clear();
}

std::optional<Connection::Answer> Client::exchange(const std::string& request,
                                                   std::span<const int> fds,
                                                   std::string_view feature,
                                                   const os::Deadline& deadline) {
  // A request that ends every server must not go round for ever, but a wait outlasts any restarts.
  constexpr int most_quick_losses = 50;
  for (int quick_losses = 0; quick_losses < most_quick_losses;) {
    std::optional<Connection> borrowed = borrow(deadline);
    if (!borrowed) return std::nullopt;
    Connection& connection = *borrowed;
    const os::Deadline quick(20ms);
    Connection::Answer answer{check_feature(connection, feature, deadline)};
    if (answer.status == AnswerStatus::ok) answer = connection.exchange(request, fds, deadline);
    if (answer.status == AnswerStatus::timed_out) return std::nullopt;
    if (answer.status == AnswerStatus::ok) {
      give_back(std::move(connection));
      return answer;
    }
    os::log([] { return "lost the daemon, and tries again"; });
    quick_losses = quick.passed() ? 0 : quick_losses + 1;
    Pool& pool = pool_.get();
    const std::lock_guard lock(pool.mutex);
    pool.idle.clear();  // They led to the same daemon.
  }
  fail<PeerLost>("the daemon in {} keeps dropping the connection; run `tensorshm serve` to see why",
                 quote(directory_.native()));
}

AnswerStatus Client::check_feature(Connection& connection, std::string_view feature,
                                   const os::Deadline& deadline) const {
  if (feature.empty()) return AnswerStatus::ok;
  const AnswerStatus status = connection.learn_features(deadline);
  if (status != AnswerStatus::ok || connection.has_feature(feature)) return status;
  fail<Unsupported>(
      "the daemon in {} runs an older release, which lacks {}; run `tensorshm restart` from this "
      "installation, which upgrades it and loses nothing",
      quote(directory_.native()), feature);
}

void Client::require(std::string_view feature) {
  const std::string request = protocol::encode({protocol::Features::type}, protocol::Features{});
  if (!exchange(request, {}, feature, os::Deadline(patience))) throw_unresponsive();
}

Connection Client::connect() {
  std::optional<Connection> connection = connect(os::Deadline(15s));
  if (!connection) throw_unresponsive();
  return std::move(*connection);
}

std::optional<Connection> Client::connect(const os::Deadline& deadline) {
  const os::Deadline grace(800ms);  // For a daemon that is about to be back.
  for (auto pause = 200us;; pause = std::min(2 * pause, 50'000us)) {
    if (std::optional<Connection> connection = try_connect(deadline, !grace.passed()))
      return connection;
    if (deadline.passed()) return std::nullopt;
    os::check_interrupt();
    check_open();
    std::this_thread::sleep_for(deadline.left(pause));
  }
}

// Nothing if it is worth another try: a daemon was just started, or one was on its way out.
std::optional<Connection> Client::try_connect(const os::Deadline& deadline, bool is_patient) {
  const protocol::Directory directory = protocol::open_directory(directory_, false);
  const auto seen = directory.find(protocol::socket_name);
  std::optional<os::Fd> socket;
  if (seen) socket = os::connect_at(directory.fd, protocol::socket_name);
  if (!socket) find_daemon(directory, is_patient);
  if (!socket || !*socket) return std::nullopt;
  if (const uid_t user = os::peer_credentials(*socket).uid; user != directory.owner) {
    fail<PermissionDenied>("the daemon in {} runs as user {}, who does not own the directory",
                           quote(directory_.native()), user);
  }
  Connection::Superseded superseded = use_socket(directory, seen);
  if (!superseded) return std::nullopt;
  Connection connection(std::move(*socket), closed_, std::move(superseded));
  const protocol::Hello hello{{}, Identity::current().id(), ::getpid(), os::command_line()};
  const auto answer = connection.exchange(protocol::encode({hello.type}, hello), {}, deadline);
  if (answer.status != AnswerStatus::ok) return std::nullopt;
  decode_reply<protocol::Greeting>(answer.packet);
  os::log([this] { return "connected to " + quote(directory_.native()); });
  return connection;
}

// Nobody listens. This starts a daemon, throws, or returns so that the one before can come back.
void Client::find_daemon(const protocol::Directory& directory, bool is_patient) {
  Pool& pool = pool_.get();
  std::unique_lock lock(pool.mutex);
  // With another connection open, the daemon lives, and makes its socket again.
  if (is_patient && !pool.users.expired()) return;
  lock.unlock();
  if (!autostart_ || (directory.fd && directory.owner != ::geteuid())) {
    fail<NotFound>("no daemon is running in {}; its owner can start one with `tensorshm serve`",
                   quote(directory_.native()));
  }
  if (directory.find(protocol::limits_mark_name)) {
    if (is_patient) return;  // Its supervisor may be starting it again.
    fail<NotFound>(
        "the daemon in {} has ended, and one that a client starts would lack its limits; start it "
        "with `tensorshm serve --limit`, or give the limits up with `tensorshm stop`",
        quote(directory_.native()));
  }
  protocol::open_directory(directory_, true);
  start_daemon(directory_);
}

Connection::Superseded Client::use_socket(const protocol::Directory& directory,
                                          const std::optional<protocol::Directory::FileId>& seen) {
  Pool& pool = pool_.get();
  const std::lock_guard lock(pool.mutex);
  if (directory.find(protocol::socket_name) != seen) return nullptr;
  Connection::Superseded users = pool.users.lock();
  if (users && pool.socket == seen) return users;
  if (users) *users = true;
  pool.idle.clear();
  pool.socket = seen;
  pool.users = users = std::make_shared<std::atomic<bool>>(false);
  return users;
}

std::optional<Connection> Client::borrow(const os::Deadline& deadline) {
  check_open();
  Pool& pool = pool_.get();
  std::unique_lock lock(pool.mutex);
  if (pool.idle.empty()) {
    lock.unlock();
    return connect(deadline);
  }
  Connection connection = std::move(pool.idle.back());
  pool.idle.pop_back();
  return connection;
}

void Client::give_back(Connection connection) {
  constexpr std::size_t most_idle = 8;
  Pool& pool = pool_.get();
  const std::lock_guard lock(pool.mutex);
  if (closed_ || connection.is_superseded() || pool.idle.size() >= most_idle) return;
  pool.idle.push_back(std::move(connection));
}

void Client::throw_unresponsive() const {
  fail<Timeout>("the daemon in {} does not answer; see whether its process is stopped",
                quote(directory_.native()));
}

}  // namespace detail
}  // namespace tensorshm
