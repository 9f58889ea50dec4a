#include "os/memfd.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "core/fail.hpp"
#include "os/system_error.hpp"

namespace tensorshm::os {

Fd make_memfd(const char* label, std::uint64_t bytes) {
  Fd fd = [&] {
    const auto lock = block_fork();
    return checked_fd(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), "make shared memory");
  }();
  if (::ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw_errno("size shared memory");
  }
  return fd;
}

Fd make_sealed_memfd(const char* label, std::string_view content) {
  Fd fd = make_memfd(label, content.size());
  fd.write_at(0, std::as_bytes(std::span(content)));
  if (::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SEAL) != 0) {
    throw_errno("seal shared memory");
  }
  return fd;
}

bool is_sealed(const Fd& fd) {
  constexpr int wanted = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE;
  const int seals = ::fcntl(fd.get(), F_GET_SEALS);
  return seals >= 0 && (seals & wanted) == wanted;
}

bool try_to_seal(const Fd& memfd) noexcept {
  return ::fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_WRITE) == 0;
}

std::string memfd_label(const Fd& fd) {
  constexpr std::string_view before = "/memfd:";
  constexpr std::string_view after = " (deleted)";
  std::error_code ignored;
  const std::string link = std::filesystem::read_symlink(fd.path(), ignored);
  if (!link.starts_with(before)) return {};
  const std::size_t end = link.size() - (link.ends_with(after) ? after.size() : 0);
  return link.substr(before.size(), end - before.size());
}

bool is_this_users(const Fd& fd) {
  struct stat status{};
  if (::fstat(fd.get(), &status) != 0 || status.st_uid != ::geteuid()) return false;
  // Every user that this namespace does not map looks like "nobody", who may also be ourselves.
  // Only a file's true owner can open it with O_NOATIME.
  return static_cast<bool>(Fd(::open(fd.path().c_str(), O_RDONLY | O_CLOEXEC | O_NOATIME)));
}

std::chrono::system_clock::time_point time_of(const Fd& fd) noexcept {
  struct stat status{};
  ::fstat(fd.get(), &status);
  return std::chrono::system_clock::from_time_t(status.st_mtim.tv_sec) +
         std::chrono::nanoseconds(status.st_mtim.tv_nsec);
}

void set_time(const Fd& fd, std::chrono::system_clock::time_point time) noexcept {
  const std::int64_t nanoseconds = std::chrono::nanoseconds(time.time_since_epoch()).count();
  const timespec given{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  if (::futimens(fd.get(), std::array{given, given}.data()) != 0) ::futimens(fd.get(), nullptr);
}

MappedFile::MappedFile(const Fd& fd) {
  const std::uint64_t bytes = fd.size_bytes();
  // Before Linux 6.7, a shared mapping of a write-sealed file could be refused even for reading.
  const void* data = ::mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, fd.get(), 0);
  if (data == MAP_FAILED) throw_errno("map a manifest");
  content_ = {static_cast<const char*>(data), bytes};
}

MappedFile::~MappedFile() {
  if (content_.empty() || (kept_from_children_ && stamp_.inherited())) return;
  ::munmap(const_cast<char*>(content_.data()), content_.size());
}

void MappedFile::keep_from_children() {
  kept_from_children_ =
      ::madvise(const_cast<char*>(content_.data()), content_.size(), MADV_DONTFORK) == 0;
}

void MappedFile::swap(MappedFile& other) noexcept {
  std::swap(content_, other.content_);
  std::swap(kept_from_children_, other.kept_from_children_);
  std::swap(stamp_, other.stamp_);
}

SharedMemory::SharedMemory(const Fd& fd, std::uint64_t bytes) {
  const int seals = ::fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fd.size_bytes() < bytes) {
    fail<FormatError>("shared memory is not a memfd of the size that was announced");
  }
  const auto lock = block_fork();
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (data == MAP_FAILED) throw_errno("map shared memory");
  bytes_ = {static_cast<std::byte*>(data), bytes};
  ::madvise(data, bytes, MADV_DONTFORK);
}

SharedMemory::~SharedMemory() {
  if (!stamp_.inherited()) ::munmap(bytes_.data(), bytes_.size());
}

}  // namespace tensorshm::os
