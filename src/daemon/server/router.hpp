#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "daemon/server/session.hpp"

namespace tensorshm::daemon {

/// A request in progress. Its handler answers it exactly once, now or later, or throws an Error.
struct Call {
  /// Throws FormatError if there is none.
  os::Fd take_last_fd();
  /// Logs "process 7 <deed> '<name>'", and the version unless it is zero.
  void log(const char* deed, const std::string& name, std::uint64_t version = 0) const;

  SessionId id;
  Session& session;
  std::vector<os::Fd> fds;
};

/// Gives each request to the part of the daemon that has asked for its type.
class Router {
 public:
  Router();
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;

  /// `handler` takes a Call& and a const Request&.
  template <protocol::ValidRequest Request, class Handler>
  void on(Handler handler) {
    add(Request::type, [handler](Call& call, const std::string& packet) {
      handler(call, protocol::decode_body<Request>(packet));
    });
  }
  /// The same for a method of `part`.
  template <class Part, class Request>
  void on(Part& part, void (Part::*method)(Call&, const Request&)) {
    on<Request>(std::bind_front(method, &part));
  }
  /// Lets clients send the requests that need this feature.
  void offer(std::string_view feature) { features_.names.emplace_back(feature); }

  /// Throws Unsupported for a request from a later release.
  void dispatch(SessionId id, Session& session, Session::Request request) const;

 private:
  using Route = std::function<void(Call&, const std::string& packet)>;

  void add(protocol::Type type, Route route);

  std::map<protocol::Type, Route> routes_;
  protocol::Features::Reply features_;
};

}  // namespace tensorshm::daemon
