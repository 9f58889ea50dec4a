#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "os/fd.hpp"

// Unix sockets that keep message boundaries and carry descriptors. No call here blocks.

namespace tensorshm::os {

inline constexpr std::size_t max_packet_bytes = 64 << 10;
inline constexpr std::size_t max_packet_fds = 64;

/// Sockets are named inside an open folder, since a socket's own path can have only 107 bytes.
Fd listen_at(const Fd& folder, const char* name);

/// Nothing if nobody listens there, and an empty descriptor if the listener's backlog is full.
std::optional<Fd> connect_at(const Fd& folder, const char* name);

/// False if the peer is gone or has stopped reading.
bool send_packet(const Fd& socket, std::string_view bytes, std::span<const int> fds = {});

struct Packet {
  enum class Status { ok, none_yet, hung_up, too_large, out_of_descriptors };
  Status status = Status::ok;
  std::string bytes{};
  std::vector<Fd> fds{};
};

Packet receive_packet(const Fd& socket);

/// Whether the peer has yet to read something that was sent on `socket`.
bool peer_has_unread(const Fd& socket);

struct Credentials {
  pid_t pid = 0;  ///< Zero if the peer is outside this PID namespace.
  uid_t uid = 0;
  std::vector<gid_t> groups;
};

Credentials peer_credentials(const Fd& socket);

}  // namespace tensorshm::os
