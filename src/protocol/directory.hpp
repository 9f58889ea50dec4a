#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "os/fd.hpp"

namespace tensorshm::protocol {

inline constexpr const char* socket_name = "daemon.sock";
inline constexpr const char* lock_name = "daemon.lock";
/// It is there from `serve --limit` until `stop`, or a `serve` with no limit. Meanwhile no client
/// starts a daemon, which would have no limits.
inline constexpr const char* limits_mark_name = "daemon.limited";

/// `given`, else $TENSORSHM_DIR, else the per-user directory; as an absolute path.
std::filesystem::path resolve_directory(const std::filesystem::path& given);

/// The open directory where a daemon and its clients meet.
struct Directory {
  os::Fd fd;  ///< Empty if it does not exist.
  uid_t owner = 0;

  /// Tells one file of that name from the next. Nothing if there is none.
  using FileId = std::array<std::int64_t, 3>;
  std::optional<FileId> find(const char* name) const;
};

/// Throws PermissionDenied for a symlink, for a directory that everyone may write to, and for
/// another user's unless `serve --group` has shared it with this user.
Directory open_directory(const std::filesystem::path& path, bool create);

}  // namespace tensorshm::protocol
