#include "os/lease.hpp"

#include <fcntl.h>

#include <limits>

#include "os/system_error.hpp"

namespace tensorshm::os {
namespace {

struct flock lock_request(short type, std::optional<std::uint64_t> byte) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(byte.value_or(0));
  lock.l_len = byte ? 1 : 0;
  return lock;
}

}  // namespace

Fd take_lease(const Fd& file, std::uint64_t number) {
  Fd lease = checked_fd(::open(file.path().c_str(), O_RDONLY | O_CLOEXEC), "take a lease");
  make_lease(lease, number);
  return lease;
}

Fd reopen(const Fd& file) {
  return checked_fd(::open(file.path().c_str(), O_RDWR | O_CLOEXEC), "open shared memory");
}

void make_lease(const Fd& open, std::uint64_t number) {
  struct flock lock = lock_request(F_RDLCK, number);
  if (::fcntl(open.get(), F_OFD_SETLK, &lock) != 0) throw_errno("lock a lease");
}

void end_lease(const Fd& lease) noexcept {
  struct flock lock = lock_request(F_UNLCK, std::nullopt);
  ::fcntl(lease.get(), F_OFD_SETLK, &lock);
}

bool is_leased(const Fd& file, std::optional<std::uint64_t> number) noexcept {
  return number ? is_leased_between(file, *number, *number + 1)
                : is_leased_between(file, 0, std::numeric_limits<off_t>::max());
}

bool is_leased_between(const Fd& file, std::uint64_t first, std::uint64_t end) noexcept {
  struct flock lock = lock_request(F_WRLCK, first);
  lock.l_len = static_cast<off_t>(end - first);
  return ::fcntl(file.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

std::vector<std::uint64_t> find_leases(const Fd& file) {
  std::vector<std::uint64_t> numbers;
  // The kernel names any one lock in a range, so both sides of it are searched in turn.
  std::vector<std::pair<off_t, off_t>> ranges{{0, std::numeric_limits<off_t>::max()}};
  while (!ranges.empty()) {
    const auto [begin, end] = ranges.back();
    ranges.pop_back();
    struct flock lock = lock_request(F_WRLCK, begin);
    lock.l_len = end - begin;
    if (begin >= end || ::fcntl(file.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK)
      continue;
    numbers.push_back(lock.l_start);
    if (lock.l_len != 1) continue;  // It is not one of ours.
    ranges.emplace_back(begin, lock.l_start);
    ranges.emplace_back(lock.l_start + 1, end);
  }
  return numbers;
}

}  // namespace tensorshm::os
