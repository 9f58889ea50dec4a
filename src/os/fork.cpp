#include "os/fork.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstring>
#include <new>
#include <string_view>
#include <vector>

namespace tensorshm::os {
namespace {

std::atomic<std::uint64_t> current_generation{0};
std::atomic<std::uint64_t> forks_so_far{0};

struct ForkState {
  std::recursive_mutex mutex;
  std::vector<bool> dropped;  // By descriptor number.
  std::vector<std::string_view> device_prefixes;
};

ForkState& fork_state() {
  static auto* state = new ForkState;
  return *state;
}

// This runs between fork and the child's first instruction, so it must not allocate.
void drop_device_files(const ForkState& state, int null) {
  const int folder = ::open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  alignas(dirent64) std::array<char, 4096> records{};
  for (ssize_t size = 0;
       (size = ::syscall(SYS_getdents64, folder, records.data(), records.size())) > 0;) {
    for (ssize_t at = 0; at < size;) {
      const auto* record = reinterpret_cast<const dirent64*>(records.data() + at);
      at += record->d_reclen;
      std::array<char, 32> path{};
      int fd = -1;
      std::from_chars(record->d_name, record->d_name + std::strlen(record->d_name), fd);
      if (fd < 0 || ::readlinkat(folder, record->d_name, path.data(), path.size() - 1) < 0) {
        continue;
      }
      for (const std::string_view prefix : state.device_prefixes) {
        if (std::string_view(path.data()).starts_with(prefix)) ::dup3(null, fd, O_CLOEXEC);
      }
    }
  }
  ::close(folder);
}

void in_forked_child() {
  ForkState& state = fork_state();
  current_generation.fetch_add(1);
  // A recursive mutex knows its owner by thread id, and the child's is another.
  new (&state.mutex) std::recursive_mutex;
  const int null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  if (null < 0) return;
  for (std::size_t fd = 0; fd < state.dropped.size(); ++fd) {
    if (state.dropped[fd]) ::dup3(null, static_cast<int>(fd), O_CLOEXEC);
    state.dropped[fd] = false;
  }
  if (!state.device_prefixes.empty()) drop_device_files(state, null);
  ::close(null);
}

[[maybe_unused]] const int fork_handlers = ::pthread_atfork(
    [] {
      fork_state().mutex.lock();
      ++forks_so_far;
    },
    [] { fork_state().mutex.unlock(); }, in_forked_child);

}  // namespace

std::uint64_t fork_generation() noexcept {
  return current_generation.load(std::memory_order_relaxed);
}

std::uint64_t fork_count() noexcept { return forks_so_far.load(std::memory_order_relaxed); }

std::unique_lock<std::recursive_mutex> block_fork() { return std::unique_lock(fork_state().mutex); }

void drop_in_children(int fd, bool drop) noexcept {
  const auto lock = block_fork();
  std::vector<bool>& dropped = fork_state().dropped;
  const auto number = static_cast<std::size_t>(fd);
  if (number >= dropped.size()) dropped.resize(2 * number + 64);
  dropped[number] = drop;
}

void drop_device_files_in_children(const char* prefix) {
  const auto lock = block_fork();
  fork_state().device_prefixes.emplace_back(prefix);
}

}  // namespace tensorshm::os
