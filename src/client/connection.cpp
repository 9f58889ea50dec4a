#include "client/connection.hpp"

#include <iterator>

#include "os/system_error.hpp"

namespace tensorshm {
namespace {

bool succeeded(const Connection::Answer& answer) {
  return answer.status == Connection::Answer::Status::ok &&
         protocol::decode_header(answer.packet).type != protocol::Type::failure;
}

template <class Request>
std::string encode_empty() {
  return protocol::encode({Request::type}, Request{});
}

}  // namespace

Connection::Answer Connection::exchange(const std::string& request, std::span<const int> fds,
                                        const os::Deadline& deadline) {
  for (; fds.size() > os::max_packet_fds; fds = fds.subspan(os::max_packet_fds)) {
    Answer staged =
        round_trip(encode_empty<protocol::Stage>(), fds.first(os::max_packet_fds), deadline);
    if (!succeeded(staged)) return staged;
  }
  Answer answer = round_trip(request, fds, deadline);
  if (!succeeded(answer)) return answer;
  for (auto left = protocol::decode_header(answer.packet).fds_to_follow; left != 0;) {
    Answer batch = round_trip(encode_empty<protocol::More>(), {}, deadline);
    if (!succeeded(batch)) return batch;
    std::ranges::move(batch.fds, std::back_inserter(answer.fds));
    left = protocol::decode_header(batch.packet).fds_to_follow;
  }
  return answer;
}

Connection::Answer Connection::round_trip(const std::string& request, std::span<const int> fds,
                                          const os::Deadline& deadline) {
  using enum os::Packet::Status;
  if (!os::send_packet(socket_, request, fds)) return {Answer::Status::lost};
  for (;;) {
    if (!os::poll_readable(socket_.get(), deadline)) {
      if (*closed_) fail<Closed>("the store, channel end or group was closed during the call");
      if (is_superseded()) return {Answer::Status::lost};
      if (deadline.passed()) return {Answer::Status::timed_out};
      continue;
    }
    os::Packet packet = os::receive_packet(socket_);
    if (packet.status == ok) return {{}, std::move(packet.bytes), std::move(packet.fds)};
    if (packet.status == hung_up) return {Answer::Status::lost};
    if (packet.status == too_large) fail<FormatError>("the daemon's reply is too large");
    if (packet.status == out_of_descriptors) os::throw_errno("receive shared memory", EMFILE);
  }
}

Connection::Answer::Status Connection::learn_features(const os::Deadline& deadline) {
  if (features_) return Answer::Status::ok;
  const Answer answer = round_trip(encode_empty<protocol::Features>(), {}, deadline);
  if (answer.status != Answer::Status::ok) return answer.status;
  try {
    features_ = decode_reply<protocol::Features::Reply>(answer.packet).names;
  } catch (const FormatError&) {
    features_.emplace();  // It is the first release.
  }
  return Answer::Status::ok;
}

bool Connection::wait_for_hang_up(const os::Deadline& deadline) {
  return os::await_readable(socket_.get(), deadline);
}

}  // namespace tensorshm
