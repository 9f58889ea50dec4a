#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/connection.hpp"
#include "protocol/directory.hpp"
#include "tensorshm/options.hpp"

namespace tensorshm {

template <class Request>
struct Response {
  typename Request::Reply body;
  std::vector<os::Fd> fds;
};

/// How daemons know this process. A forked child is another.
class Identity {
 public:
  static Identity& current() { return os::process_wide<Identity>(); }
  Identity();

  const Id& id() const { return id_; }
  protocol::RequestId next_request() { return {id_, ++requests_}; }
  /// Hangs up when this process ends.
  const os::Fd& liveness_pipe();

 private:
  Id id_;
  std::atomic<std::uint64_t> requests_{0};
  std::mutex mutex_;
  std::optional<os::LivenessPipe> liveness_pipe_;
};

namespace detail {

/// Talks to one directory's daemon. Each call has a connection to itself, so one thread's wait
/// delays no other. A lost connection is replaced and the request is sent again. All connections
/// lead to one daemon: when a new one leads to another socket, the older ones are given up.
class Client {
 public:
  /// What the daemon gets for an answer, however short the caller's time-out is.
  static constexpr std::chrono::seconds least_patience{1};

  explicit Client(const ConnectOptions& options);

  /// The client behind a Store, which this layer does not otherwise know.
  template <class Store>
  static const std::shared_ptr<Client>& of(const Store& store) {
    return store.client_;
  }
  const std::filesystem::path& directory() const { return directory_; }
  bool closed() const { return closed_; }
  void check_open() const {
    if (closed_) fail<Closed>("the store is closed; connect again");
  }

  /// Connects now, so that a bad directory is reported early.
  void warm_up();
  void close() noexcept;

  /// For requests that are answered promptly. A caller's own `timeout` shortens the patience, but
  /// not below `least_patience`.
  template <class Request>
  Response<Request> call(const Request& request, std::span<const int> fds = {},
                         Seconds timeout = forever) {
    const os::Deadline deadline(std::clamp<Seconds>(timeout, least_patience, patience));
    auto response = try_call(request, fds, deadline);
    if (!response) throw_unresponsive();
    return std::move(*response);
  }

  /// For requests that wait. Nothing, and the request is cancelled, once the deadline passes.
  /// Both calls throw Unsupported, and send nothing, if the daemon lacks the request's feature.
  template <protocol::ValidRequest Request>
  std::optional<Response<Request>> try_call(const Request& request, std::span<const int> fds,
                                            const os::Deadline& deadline) {
    std::string_view feature;
    if constexpr (requires { request.feature(); }) feature = request.feature();
    auto answer = exchange(protocol::encode({Request::type}, request), fds, feature, deadline);
    if (!answer) return std::nullopt;
    return Response<Request>{decode_reply<typename Request::Reply>(answer->packet),
                             std::move(answer->fds)};
  }

  /// Throws Unsupported now, so that no long work comes before a request that the daemon lacks.
  void require(std::string_view feature);

  /// A connection of the caller's own, with the hello done. Throws NotFound if there is no daemon
  /// and none may be started.
  Connection connect();

 private:
  /// Long enough for the daemon to free hundreds of gigabytes before it answers.
  static constexpr std::chrono::seconds patience{120};

  struct Pool {
    std::mutex mutex;
    std::vector<Connection> idle;
    std::optional<protocol::Directory::FileId> socket;
    Connection::Superseded::weak_type users;  ///< Of that socket.
  };

  std::optional<Connection::Answer> exchange(const std::string& request, std::span<const int> fds,
                                             std::string_view feature,
                                             const os::Deadline& deadline);
  /// Throws Unsupported if the daemon lacks it. The status is that of asking.
  Connection::Answer::Status check_feature(Connection& connection, std::string_view feature,
                                           const os::Deadline& deadline) const;
  /// These two give nothing once the deadline has passed.
  std::optional<Connection> connect(const os::Deadline& deadline);
  std::optional<Connection> borrow(const os::Deadline& deadline);
  std::optional<Connection> try_connect(const os::Deadline& deadline, bool is_patient);
  void find_daemon(const protocol::Directory& directory, bool is_patient);
  /// Null if the socket has been replaced since it was `seen`.
  Connection::Superseded use_socket(const protocol::Directory& directory,
                                    const std::optional<protocol::Directory::FileId>& seen);
  void give_back(Connection connection);
  [[noreturn]] void throw_unresponsive() const;

  std::filesystem::path directory_;
  bool autostart_;
  std::atomic<bool> closed_{false};
  os::PerProcess<Pool> pool_;
};

}  // namespace detail
}  // namespace tensorshm
