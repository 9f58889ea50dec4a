#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <optional>

#include "daemon/failover/replicated_state.hpp"
#include "os/timer.hpp"
#include "protocol/directory.hpp"

namespace tensorshm::daemon {

/// Its descriptors are the directory, the lock, the mark that it is in use, and the listener.
struct EndpointRecord {
  static constexpr const char* prefix = "endpoint";
  std::uint64_t socket_inode = 0;
  static auto fields(auto& self) { return std::tie(self.socket_inode); }
  static bool is_sound(std::size_t fd_count) { return fd_count == 4; }
};

/// The daemon's place in its directory: the lock that makes it the only one, and the socket.
class Endpoint {
 public:
  /// Gets each new connection, with the reason to turn it away if there is one.
  using Admit = std::function<void(os::Fd& socket, const std::optional<Error>& refusal)>;

  struct Options {
    std::filesystem::path directory;
    std::optional<gid_t> group;  ///< Its members may connect too.
    bool has_limits = false;
    /// An operator runs it. One that a client has started ends with its directory.
    bool is_supervised = false;
  };

  /// Takes over the one in the replicated state, if there is one. Else it throws Conflict if
  /// another daemon serves the directory.
  Endpoint(os::EventLoop& events, ReplicatedState& state, Options options, Admit admit,
           std::function<bool()> has_clients);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  /// Its directory is gone, or is another daemon's, or has been made again only for the clients
  /// that were connected. So the daemon is to end with the last of them.
  bool is_abandoned() const { return orphaned_ || is_provisional_; }
  /// Its files were deleted, and another daemon has taken their place.
  bool is_displaced() const { return is_displaced_; }
  /// Whether clients are kept from starting a daemon after this one.
  void mark_limits(bool has_limits) const;

 private:
  void claim();
  bool make_directory_again();
  void save();
  bool try_to_lock();
  void listen();
  void accept();
  std::optional<Error> refusal_for(const os::Fd& socket) const;
  void watch_files();
  void on_file_events();
  void repair();

  os::EventLoop& events_;
  ReplicatedState& state_;
  os::SharedFd directory_;
  Options options_;
  Admit admit_;
  std::function<bool()> has_clients_;
  os::SharedFd lock_;
  os::SharedFd in_use_mark_;
  os::Fd spare_;  // Given up to accept a client when descriptors run out, and tell it so.
  std::optional<os::EventLoop::Watch> listener_;
  std::optional<os::EventLoop::Watch> files_watch_;
  os::Timer repair_timer_;
  std::uint64_t socket_inode_ = 0;
  bool orphaned_ = false;
  bool is_displaced_ = false;
  bool is_provisional_ = false;
};

}  // namespace tensorshm::daemon
