#pragma once

#include "client/connection.hpp"
#include "protocol/directory.hpp"
#include "rig.hpp"

namespace tensorshm::test {

/// A client that sends whatever it is told to.
class RawClient {
 public:
  explicit RawClient(const Store& store)
      : socket_(os::connect_at(protocol::open_directory(store.directory(), false).fd,
                               protocol::socket_name)
                    .value()) {}

  bool send(const std::string& packet, std::span<const int> fds = {}) const {
    return os::send_packet(socket_, packet, fds);
  }
  os::Packet ask(const std::string& packet, std::span<const int> fds = {}) const {
    EXPECT_TRUE(send(packet, fds));
    return receive();
  }
  os::Packet receive() const {
    os::Packet reply;
    EXPECT_TRUE(eventually([&] {
      reply = os::receive_packet(socket_);
      return reply.status != os::Packet::Status::none_yet;
    }));
    return reply;
  }
  void greet() const { decode_reply<protocol::Greeting>(ask(encoded(protocol::Hello{})).bytes); }

  template <class Request>
  static std::string encoded(const Request& request) {
    return protocol::encode({Request::type}, request);
  }

 private:
  os::Fd socket_;
};

}  // namespace tensorshm::test
