#include "os/socket.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <memory>

#include "os/system_error.hpp"

namespace tensorshm::os {
namespace {

struct Address {
  Address(const Fd& folder, const char* name) {
    value.sun_family = AF_UNIX;
    (folder.path() + '/' + name).copy(value.sun_path, sizeof value.sun_path - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&value); }
  sockaddr_un value{};
};

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(max_packet_fds * sizeof(int))> bytes{};
};

Fd make_socket() {
  const auto lock = block_fork();
  return checked_fd(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                    "make a socket");
}

std::vector<Fd> take_descriptors(msghdr& message) {
  std::vector<Fd> fds;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part != nullptr;
       part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    for (std::size_t at = 0; at + CMSG_LEN(sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
      fds.emplace_back(fd);
    }
  }
  return fds;
}

}  // namespace

Fd listen_at(const Fd& folder, const char* name) {
  Fd socket = make_socket();
  if (::bind(socket.get(), Address(folder, name).get(), sizeof(sockaddr_un)) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    throw_errno("listen on the daemon's socket");
  }
  return socket;
}

std::optional<Fd> connect_at(const Fd& folder, const char* name) {
  Fd socket = make_socket();
  if (::connect(socket.get(), Address(folder, name).get(), sizeof(sockaddr_un)) == 0) return socket;
  if (errno == ENOENT || errno == ECONNREFUSED) return std::nullopt;
  if (errno == EAGAIN || errno == EINTR) return Fd();
  throw_errno("connect to the daemon");
}

bool send_packet(const Fd& socket, std::string_view bytes, std::span<const int> fds) {
  if (fds.size() > max_packet_fds) throw_errno("send a message", EMSGSIZE);
  iovec part{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  ControlBuffer control;
  if (!fds.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  if (retry_interrupted([&] { return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL); }) >= 0) {
    return true;
  }
  if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN || errno == EAGAIN) return false;
  throw_errno("send a message");
}

Packet receive_packet(const Fd& socket) {
  using enum Packet::Status;
  // Left uninitialised: most packets touch only its first page.
  const auto buffer = std::make_unique_for_overwrite<std::array<char, max_packet_bytes>>();
  iovec part{buffer->data(), buffer->size()};
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = control.bytes.size();

  const auto lock = block_fork();
  const ssize_t size =
      retry_interrupted([&] { return ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC); });
  if (size < 0) return {errno == EAGAIN ? none_yet : hung_up};
  std::vector<Fd> fds = take_descriptors(message);
  if (size == 0) return {hung_up};
  if ((message.msg_flags & MSG_TRUNC) != 0) return {too_large};
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return {fds.size() == max_packet_fds ? too_large : out_of_descriptors};
  }
  return {ok, std::string(buffer->data(), static_cast<std::size_t>(size)), std::move(fds)};
}

bool peer_has_unread(const Fd& socket) {
  int bytes = 0;
  return ::ioctl(socket.get(), SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

Credentials peer_credentials(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    throw_errno("identify the peer");
  }
  size = 0;  // This asks for the size.
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0) {
    groups.clear();
  }
  groups.push_back(peer.gid);
  return {peer.pid, peer.uid, std::move(groups)};
}

}  // namespace tensorshm::os
