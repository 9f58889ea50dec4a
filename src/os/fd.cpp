#include "os/fd.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <vector>

#include "core/text.hpp"
#include "os/system_error.hpp"

namespace tensorshm::os {

namespace {

std::atomic<std::int64_t> open_count{0};
thread_local const std::function<void(Fd)>* slow_closer = nullptr;

bool may_close_slowly(int fd, const struct stat& status) {
  // A GPU's segment tells no size. The spare descriptors are on /dev/null.
  if (S_ISCHR(status.st_mode)) return status.st_rdev != makedev(1, 3);
  // A lease is read-only, and must end when it is closed.
  return std::cmp_greater(status.st_blocks * S_BLKSIZE, SlowCloses::quick_bytes) &&
         (::fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

}  // namespace

SlowCloses::SlowCloses(std::function<void(Fd)> close_later)
    : close_later_(std::move(close_later)),
      outer_(std::exchange(slow_closer, close_later_ ? &close_later_ : nullptr)) {}

SlowCloses::~SlowCloses() { slow_closer = outer_; }

Fd::Fd(int fd) noexcept : fd_(fd) {
  if (fd_ < 0) return;
  drop_in_children(fd_, true);
  ++open_count;
}

Fd::~Fd() {
  // A child may have closed every descriptor and used the number again, as daemons do.
  if (fd_ < 0 || stamp_.inherited()) return;
  const int saved_errno = errno;
  auto lock = block_fork();
  drop_in_children(fd_, false);
  --open_count;
  // The last close of a large segment takes a long time, and must not hold up other threads. A
  // child that is forked in between would keep the file, so the lock is held for all else.
  struct stat status{};
  if (::fstat(fd_, &status) == 0 && !S_ISSOCK(status.st_mode) && !S_ISFIFO(status.st_mode)) {
    lock.unlock();
  }
  if (slow_closer != nullptr && may_close_slowly(fd_, status)) {
    (*slow_closer)(Fd(fd_));
  } else {
    ::close(fd_);
  }
  errno = saved_errno;
}

std::string Fd::path() const { return "/proc/self/fd/" + std::to_string(fd_); }

std::uint64_t Fd::size_bytes() const {
  struct stat status{};
  if (::fstat(fd_, &status) != 0) throw_errno("find a file's size");
  return static_cast<std::uint64_t>(status.st_size);
}

std::uint64_t Fd::allocated_bytes() const noexcept {
  struct stat status{};
  ::fstat(fd_, &status);
  return static_cast<std::uint64_t>(status.st_blocks) * S_BLKSIZE;
}

std::size_t Fd::read_at(std::uint64_t offset, std::span<std::byte> out) const {
  std::size_t done = 0;
  while (done < out.size()) {
    const ssize_t count = retry_interrupted([&] {
      return ::pread(fd_, out.data() + done, out.size() - done, static_cast<off_t>(offset + done));
    });
    if (count < 0) throw_errno("read");
    if (count == 0) break;
    done += static_cast<std::size_t>(count);
  }
  return done;
}

void Fd::write_at(std::uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = retry_interrupted(
        [&] { return ::pwrite(fd_, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    if (count < 0) throw_errno("write");
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

Fd checked_fd(int fd, std::string_view action) {
  if (fd < 0) throw_errno(action);
  return Fd(fd);
}

std::vector<int> numbers(std::span<const Fd> fds) {
  std::vector<int> out;
  out.reserve(fds.size());
  for (const Fd& fd : fds) out.push_back(fd.get());
  return out;
}

std::string read_small_file(const std::string& path, std::size_t limit_bytes) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(limit_bytes, '\0');
  const ssize_t count = file ? ::read(file.get(), text.data(), text.size()) : 0;
  text.resize(count > 0 ? static_cast<std::size_t>(count) : 0);
  return text;
}

void close_descriptors(int first, int end) {
  if (first >= end || ::syscall(SYS_close_range, first, end - 1, 0) == 0) return;
  for (long fd = first; fd < std::min<long>(end, ::sysconf(_SC_OPEN_MAX)); ++fd)
    ::close(static_cast<int>(fd));
}

void make_nonblocking(const Fd& fd) {
  if (::fcntl(fd.get(), F_SETFL, O_NONBLOCK) != 0) throw_errno("set up a descriptor");
}

bool has_hung_up(const Fd& fd) noexcept {
  pollfd request{fd.get(), 0, 0};
  return ::poll(&request, 1, 0) > 0;
}

Fd open_spare() { return Fd(::open("/dev/null", O_RDONLY | O_CLOEXEC)); }

DescriptorRoom descriptor_room() {
  rlimit allowed{};
  ::getrlimit(RLIMIT_NOFILE, &allowed);
  const auto limit = static_cast<std::int64_t>(std::min<rlim_t>(allowed.rlim_cur, 1 << 30));
  return {limit, limit - open_count - (STDERR_FILENO + 1)};
}

void check_descriptors_left(std::string_view action, std::size_t count) {
  std::vector<Fd> taken(count);
  for (Fd& fd : taken) fd = checked_fd(::open("/dev/null", O_RDONLY | O_CLOEXEC), action);
}

std::string first_line_of(const Fd& errors) {
  std::string words(errors.size_bytes(), '\0');
  errors.read_at(0, std::as_writable_bytes(std::span(words)));
  return printable(words.substr(0, words.find_first_of(std::string_view("\n\0", 2))));
}

LivenessPipe::LivenessPipe() {
  const auto lock = block_fork();
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) throw_errno("make a pipe");
  watched = Fd(ends[0]);
  held = Fd(ends[1]);
}

void LivenessPipe::poke() const noexcept {
  // With no watcher left, the write raises SIGPIPE, which the program must not see.
  sigset_t broken_pipe;
  sigset_t mask;
  sigset_t pending;
  ::sigemptyset(&broken_pipe);
  ::sigaddset(&broken_pipe, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &broken_pipe, &mask);
  const bool had_one = ::sigpending(&pending) == 0 && ::sigismember(&pending, SIGPIPE) == 1;
  // A full pipe has pokes enough.
  if (::write(held.get(), "", 1) < 0 && errno == EPIPE && !had_one) {
    const timespec no_wait{};
    retry_interrupted([&] { return ::sigtimedwait(&broken_pipe, nullptr, &no_wait); });
  }
  ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
}

bool drain_liveness_pipe(const Fd& watched) noexcept {
  std::array<char, 256> pokes{};
  const ssize_t count = ::read(watched.get(), pokes.data(), pokes.size());
  // A hang-up behind the last poke must be seen now, before requests that were sent after it.
  return count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR) || has_hung_up(watched);
}

}  // namespace tensorshm::os
