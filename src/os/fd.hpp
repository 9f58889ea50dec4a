#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "os/fork.hpp"

namespace tensorshm::os {

/// Owns a file descriptor. A forked child does not inherit what it refers to.
class Fd {
 public:
  Fd() = default;
  /// Takes over `fd`; a negative one gives an empty Fd and leaves errno alone.
  explicit Fd(int fd) noexcept;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), stamp_(other.stamp_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(stamp_, other.stamp_);
    return *this;
  }
  ~Fd();

  int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

  /// A path that opens the same file, however long its real path is, or if it has none.
  std::string path() const;
  std::uint64_t size_bytes() const;
  /// What its pages take, which is less than its size while some have never been touched.
  std::uint64_t allocated_bytes() const noexcept;
  /// Fills `out` unless the file ends first, and returns how much it read.
  std::size_t read_at(std::uint64_t offset, std::span<std::byte> out) const;
  void write_at(std::uint64_t offset, std::span<const std::byte> bytes) const;

 private:
  int fd_ = -1;
  ForkStamp stamp_;
};

/// While one exists, an Fd that is destroyed on this thread goes to `close_later` if its last close
/// may be slow. With no function, they are closed on the spot again.
class SlowCloses {
 public:
  /// Freeing this much takes about a millisecond.
  static constexpr std::uint64_t quick_bytes = 4 << 20;

  explicit SlowCloses(std::function<void(Fd)> close_later);
  SlowCloses(const SlowCloses&) = delete;
  SlowCloses& operator=(const SlowCloses&) = delete;
  ~SlowCloses();

 private:
  std::function<void(Fd)> close_later_;
  const std::function<void(Fd)>* outer_;
};

/// For a descriptor with several owners, such as a record, a reply in progress and a watch.
using SharedFd = std::shared_ptr<const Fd>;

inline SharedFd share(Fd fd) { return std::make_shared<Fd>(std::move(fd)); }

/// Owns the result of a system call, or throws "cannot <action>" if the call failed.
Fd checked_fd(int fd, std::string_view action);

std::vector<int> numbers(std::span<const Fd> fds);

/// Up to `limit_bytes` of a small file such as those in /proc, or nothing if it cannot be read.
std::string read_small_file(const std::string& path, std::size_t limit_bytes);

/// Closes the numbers from `first` up to `end`, which no Fd may own.
void close_descriptors(int first, int end = std::numeric_limits<int>::max());

void make_nonblocking(const Fd& fd);

/// Whether the other end of a pipe or a socket has been closed.
bool has_hung_up(const Fd& fd) noexcept;

/// A descriptor to give up when they have run out. Empty if they have already.
Fd open_spare();

/// The process's limit, and how far its Fds are below that.
struct DescriptorRoom {
  std::int64_t limit = 0;
  std::int64_t left = 0;
};
DescriptorRoom descriptor_room();

/// Throws, as `action` would, if fewer than `count` are left.
void check_descriptors_left(std::string_view action, std::size_t count = 1);

/// The first line of a memfd that a child process had as its stderr, safe to print.
std::string first_line_of(const Fd& errors);

/// A pipe that carries only pokes. Whoever polls `watched` sees a hang-up once `held` is closed or
/// its process dies, in any PID namespace.
struct LivenessPipe {
  LivenessPipe();
  /// Wakes the watcher, and never blocks.
  void poke() const noexcept;
  /// Whether every copy of `watched` has been closed. To learn of the watcher's end, close this
  /// one.
  bool is_unwatched() const noexcept { return has_hung_up(held); }

  Fd watched;
  Fd held;
};

/// Reads the pokes from the non-blocking `watched` end of a LivenessPipe. True if it has hung up.
bool drain_liveness_pipe(const Fd& watched) noexcept;

}  // namespace tensorshm::os
