#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "os/event_loop.hpp"
#include "os/wait.hpp"
#include "protocol/frame.hpp"

namespace tensorshm::daemon {

/// A client process, as listings show it.
struct Peer {
  Id process{};
  protocol::HolderRecord shown;
};

/// Never used twice by one server.
using SessionId = std::uint64_t;

/// Descriptors that have been sent and not yet read. The kernel counts them against all of a user's
/// sockets, so those of paused clients could keep every other process from sending one.
class DescriptorsInFlight {
 public:
  bool has_room_for(std::size_t count);
  void add(const os::Fd& socket, std::size_t count);
  void forget(const os::Fd& socket);

 private:
  std::map<const os::Fd*, std::size_t> by_socket_;
  std::size_t total_ = 0;
};

/// One client connection. It deals with the hello and with batches of descriptors, and hands whole
/// requests to its owner. It never blocks: a client that breaks the protocol or stops reading is
/// cut off.
class Session {
 public:
  struct Request {
    protocol::Type type;
    std::string packet;
    std::vector<os::Fd> fds;
  };

  /// A `refusal` is the answer to the client's hello.
  Session(os::EventLoop& events, os::Fd socket, DescriptorsInFlight& in_flight,
          std::function<void()> on_readable, std::optional<Error> refusal);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { in_flight_.forget(watch_.fd()); }

  /// Reads one packet. The owner must answer a request exactly once, now or later.
  std::optional<Request> receive();

  template <class Body>
  void reply(const Body& body, const std::vector<os::SharedFd>& fds = {}) {
    outgoing_.assign(fds.begin(), fds.end());
    send(unanswered_.value_or(protocol::Type::failure), Encoder::of(body));
  }
  /// The client may be paused by the time of the reply, and must then ask for its descriptors.
  void note_waiting() { has_waited_ = true; }

  /// Answers with a Failure. After a FormatError, the connection ends.
  void refuse(const Error& error);

  /// Set once the connection is over; the owner then destroys the session.
  bool ended() const { return ended_; }
  /// It has no request in progress, so its client would simply connect again.
  bool is_idle() const { return !unanswered_; }
  os::Clock::time_point last_heard() const { return last_heard_; }
  bool greeted() const { return peer_.has_value(); }
  const Peer& peer() const { return *peer_; }
  uid_t user() const;

 private:
  std::optional<Request> interpret(std::string packet, std::vector<os::Fd> fds);
  void greet(const std::string& packet);
  void send(protocol::Type type, const std::string& body);
  void end();

  os::EventLoop::Watch watch_;
  DescriptorsInFlight& in_flight_;
  std::optional<Error> refusal_;
  std::optional<Peer> peer_;
  std::optional<protocol::Type> unanswered_;
  std::vector<os::Fd> staged_;
  std::deque<os::SharedFd> outgoing_;
  os::Clock::time_point last_heard_ = os::Clock::now();
  bool has_waited_ = false;
  bool is_pulling_ = false;
  bool ended_ = false;
};

}  // namespace tensorshm::daemon
