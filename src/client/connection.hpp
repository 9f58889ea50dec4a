#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "os/socket.hpp"
#include "os/wait.hpp"
#include "protocol/frame.hpp"

namespace tensorshm {

/// A socket to the daemon, for one request at a time.
class Connection {
 public:
  struct Answer {
    enum class Status { ok, lost, timed_out };
    Status status = Status::ok;
    std::string packet{};
    std::vector<os::Fd> fds{};
  };

  /// The connections that went through one socket file share this. It is set once the directory has
  /// another, which may be another daemon's.
  using Superseded = std::shared_ptr<std::atomic<bool>>;

  /// Waits end with Closed once `closed` is set, and as `lost` once `superseded` is.
  Connection(os::Fd socket, const std::atomic<bool>& closed, Superseded superseded)
      : socket_(std::move(socket)), closed_(&closed), superseded_(std::move(superseded)) {}

  bool is_superseded() const { return *superseded_; }

  /// Sends an encoded request with any number of descriptors, and reads the whole reply, which may
  /// be a Failure. Unless the status is `ok`, or if it throws, the connection is of no more use.
  Answer exchange(const std::string& request, std::span<const int> fds,
                  const os::Deadline& deadline);

  /// Asks for the daemon's features, unless that was done. The status is as for exchange().
  Answer::Status learn_features(const os::Deadline& deadline);
  /// What was learned holds for the life of the connection, since a restart ends it.
  bool has_feature(std::string_view name) const {
    return features_ && std::ranges::find(*features_, name) != features_->end();
  }

  /// False on the deadline.
  bool wait_for_hang_up(const os::Deadline& deadline);

 private:
  Answer round_trip(const std::string& request, std::span<const int> fds,
                    const os::Deadline& deadline);

  os::Fd socket_;
  const std::atomic<bool>* closed_;
  Superseded superseded_;
  std::optional<std::vector<std::string>> features_;
};

/// The body of a reply. Throws the daemon's error if it is a Failure.
template <class Reply>
Reply decode_reply(const std::string& packet) {
  if (protocol::decode_header(packet).type != protocol::Type::failure) {
    return protocol::decode_body<Reply>(packet);
  }
  const auto failure = protocol::decode_body<protocol::Failure>(packet);
  throw_error(failure.code, failure.message);
}

}  // namespace tensorshm
