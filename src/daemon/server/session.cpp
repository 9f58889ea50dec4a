#include "daemon/server/session.hpp"

#include <sys/socket.h>

#include <iterator>

#include "core/text.hpp"
#include "os/log.hpp"
#include "os/socket.hpp"
#include "os/system_error.hpp"

namespace tensorshm::daemon {
namespace {

constexpr std::size_t max_command_bytes = 320;
constexpr std::size_t max_request_fds = 4096;

}  // namespace

bool DescriptorsInFlight::has_room_for(std::size_t count) {
  constexpr std::size_t most = 256;  // A quarter of the usual limit.
  if (total_ + count <= most) return true;
  std::erase_if(by_socket_, [this](const auto& item) {
    if (os::peer_has_unread(*item.first)) return false;
    total_ -= item.second;
    return true;
  });
  return total_ + count <= most;
}

void DescriptorsInFlight::add(const os::Fd& socket, std::size_t count) {
  if (count == 0) return;
  by_socket_[&socket] += count;
  total_ += count;
}

void DescriptorsInFlight::forget(const os::Fd& socket) {
  if (const auto known = by_socket_.extract(&socket)) total_ -= known.mapped();
}

Session::Session(os::EventLoop& events, os::Fd socket, DescriptorsInFlight& in_flight,
                 std::function<void()> on_readable, std::optional<Error> refusal)
    : watch_(events, std::move(socket), std::move(on_readable)),
      in_flight_(in_flight),
      refusal_(std::move(refusal)) {}

std::optional<Session::Request> Session::receive() {
  using enum os::Packet::Status;
  last_heard_ = os::Clock::now();
  os::Packet packet = os::receive_packet(watch_.fd());
  if (packet.status == none_yet) return std::nullopt;
  // Replies that nobody reads would pin descriptors, which count against all of a user's sockets.
  if (packet.status == hung_up || ended_ || unanswered_ || os::peer_has_unread(watch_.fd())) {
    end();
    return std::nullopt;
  }
  in_flight_.forget(watch_.fd());
  try {
    if (packet.status == too_large) fail<FormatError>("a message is too large");
    if (packet.status == out_of_descriptors) os::throw_errno("give the daemon a segment", EMFILE);
    return interpret(std::move(packet.bytes), std::move(packet.fds));
  } catch (const Error& error) {
    refuse(error);
    return std::nullopt;
  }
}

std::optional<Session::Request> Session::interpret(std::string packet, std::vector<os::Fd> fds) {
  if (!greeted()) {
    greet(packet);
    return std::nullopt;
  }
  const protocol::Type type = protocol::decode_header(packet).type;
  unanswered_ = type;
  has_waited_ = false;
  is_pulling_ = type == protocol::Type::more;
  if (is_pulling_) {
    send(type, {});
    return std::nullopt;
  }
  outgoing_.clear();
  std::ranges::move(fds, std::back_inserter(staged_));
  if (staged_.size() > max_request_fds) {
    fail<FormatError>("a request has more than {} descriptors", max_request_fds);
  }
  if (type == protocol::Type::stage) {
    reply(protocol::Nothing{});
    return std::nullopt;
  }
  return Request{type, std::move(packet), std::exchange(staged_, {})};
}

void Session::greet(const std::string& packet) {
  if (refusal_) throw_error(refusal_->code(), refusal_->what());
  protocol::check_greeting(packet);
  const auto hello = protocol::decode_body<protocol::Hello>(packet);
  const pid_t seen_pid = os::peer_credentials(watch_.fd()).pid;
  peer_ = Peer{hello.process,
               {seen_pid != 0 ? seen_pid : hello.pid,
                printable(hello.command.substr(0, max_command_bytes))}};
  unanswered_ = protocol::Type::hello;
  reply(protocol::Greeting{});
}

uid_t Session::user() const { return os::peer_credentials(watch_.fd()).uid; }

void Session::refuse(const Error& error) {
  os::log([&] {
    return fmt::format("refused process {}: {}", greeted() ? peer().shown.pid : 0, error.what());
  });
  staged_.clear();
  outgoing_.clear();
  // The client would take a failed system call for its own.
  std::string reason = error.what();
  if (error.code() == ErrorCode::system && reason.find("daemon") == std::string::npos) {
    reason.insert(0, "in the daemon: ");
  }
  send(protocol::Type::failure, Encoder::of(protocol::Failure{error.code(), reason}));
  if (!greeted() || error.code() == ErrorCode::format) end();
}

void Session::send(protocol::Type type, const std::string& body) {
  std::size_t count = std::min(outgoing_.size(), os::max_packet_fds);
  if (count != 0 && !is_pulling_ && (has_waited_ || !in_flight_.has_room_for(count))) count = 0;
  std::vector<os::SharedFd> batch;
  std::vector<int> fds;
  for (; batch.size() < count; outgoing_.pop_front()) {
    fds.push_back(batch.emplace_back(outgoing_.front())->get());
  }
  const protocol::Header header{type, static_cast<std::uint32_t>(outgoing_.size())};
  unanswered_.reset();
  try {
    if (!os::send_packet(watch_.fd(), Encoder::of(header) + body, fds)) return end();
    in_flight_.add(watch_.fd(), count);
  } catch (const Error& error) {
    outgoing_.clear();
    if (fds.empty()) return end();
    send(protocol::Type::failure, Encoder::of(protocol::Failure{error.code(), error.what()}));
  }
}

void Session::end() {
  ended_ = true;
  // This also makes the socket readable, so the owner hears of an end that it did not cause.
  ::shutdown(watch_.fd().get(), SHUT_RDWR);
}

}  // namespace tensorshm::daemon
