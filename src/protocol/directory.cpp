#include "protocol/directory.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "os/system_error.hpp"

namespace tensorshm::protocol {
namespace {

std::filesystem::path per_user_directory() { return fmt::format("/tmp/tensorshm-{}", ::geteuid()); }

// One component at a time, since the kernel takes no path over 4096 bytes.
os::Fd walk_to(const std::filesystem::path& path, bool create) {
  os::Fd at;
  for (auto part = path.begin(); part != path.end();) {
    const std::string name = part->string();
    const int flags = O_PATH | O_CLOEXEC | (++part == path.end() ? O_NOFOLLOW : 0);
    const int parent = at ? at.get() : AT_FDCWD;
    os::Fd next(::openat(parent, name.c_str(), flags));
    if (!next && errno == ENOENT) {
      if (!create) return {};
      if (::mkdirat(parent, name.c_str(), 0700) == 0 || errno == EEXIST) {
        next = os::Fd(::openat(parent, name.c_str(), flags));
      }
    }
    if (const int error = errno; !next) {
      os::throw_errno("open the directory " + quote(path.native()), error);
    }
    at = std::move(next);
  }
  return at;
}

}  // namespace

std::filesystem::path resolve_directory(const std::filesystem::path& given) {
  std::filesystem::path path = given;
  if (const char* set = std::getenv("TENSORSHM_DIR"); path.empty() && set != nullptr) path = set;
  if (path.empty()) return per_user_directory();
  if (path.native().find('\0') != std::string::npos) {
    fail<InvalidArgument>("the directory {} has a NUL in its path", quote(path.native()));
  }
  std::error_code error;
  path = std::filesystem::absolute(path, error);
  if (error) os::throw_errno("find the working directory", error.value());
  // "link/" and "link/." would get past the check for a symlink.
  while (path.has_relative_path() && (!path.has_filename() || path.filename() == ".")) {
    path = path.parent_path();
  }
  return path;
}

std::optional<Directory::FileId> Directory::find(const char* name) const {
  struct stat status{};
  if (!fd || ::fstatat(fd.get(), name, &status, 0) != 0) return std::nullopt;
  // A file system gives an inode's number out again at once.
  return FileId{static_cast<std::int64_t>(status.st_ino), status.st_mtim.tv_sec,
                status.st_mtim.tv_nsec};
}

Directory open_directory(const std::filesystem::path& path, bool create) {
  os::Fd fd = walk_to(path, create);
  if (!fd) return {};
  struct stat status{};
  if (::fstat(fd.get(), &status) != 0) os::throw_errno("inspect the directory");
  const std::string shown = quote(path.native());
  if (S_ISLNK(status.st_mode)) {
    fail<PermissionDenied>("the directory {} is a symlink; give the path that it points to", shown);
  }
  if (!S_ISDIR(status.st_mode)) fail<InvalidArgument>("{} is not a directory", shown);
  if ((status.st_mode & S_IWOTH) != 0) {
    fail<PermissionDenied>(
        "every user may write to the directory {}; name a new directory inside it{}", shown,
        (status.st_mode & S_ISVTX) != 0 ? "" : ", or run `chmod 700` on it");
  }
  const bool shared_with_us = (status.st_mode & S_ISGID) != 0 && path != per_user_directory() &&
                              (status.st_gid == ::getegid() || ::group_member(status.st_gid) != 0);
  if (status.st_uid != ::geteuid() && !shared_with_us) {
    fail<PermissionDenied>(
        "the directory {} is owned by user {}, and this is user {}; use a directory of your own, "
        "or have its owner run `tensorshm serve --group`",
        shown, status.st_uid, ::geteuid());
  }
  return {std::move(fd), status.st_uid};
}

}  // namespace tensorshm::protocol
