#include "os/process.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <system_error>

#include "core/text.hpp"
#include "os/fd.hpp"
#include "os/system_error.hpp"

namespace tensorshm::os {

Id random_id() {
  Id id{};
  if (retry_interrupted([&] { return ::getrandom(id.data(), id.size(), 0); }) < 0) {
    throw_errno("draw a random id");
  }
  return id;
}

std::string command_line() {
  std::string text = read_small_file("/proc/self/cmdline", 1024);
  text.erase(0, text.rfind('/', text.find('\0')) + 1);  // The program's folder says little.
  std::ranges::replace(text, '\0', ' ');
  std::ranges::replace(text, '\n', ' ');
  text.resize(std::min<std::size_t>(text.find_last_not_of(' ') + 1, 80));
  return printable(text);
}

unsigned processor_count() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1U, std::thread::hardware_concurrency());
}

std::optional<bool> has_private_pages(std::span<const std::byte> range) {
  const Fd pagemap(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  if (!pagemap) return std::nullopt;  // Some sandboxes have none.
  const auto page_bytes = static_cast<std::uintptr_t>(::getpagesize());
  const auto start = reinterpret_cast<std::uintptr_t>(range.data());
  const std::uintptr_t end_page = (start + range.size() - 1) / page_bytes + 1;
  std::array<std::uint64_t, 1024> words{};
  for (std::uintptr_t page = start / page_bytes; page < end_page; page += words.size()) {
    const auto batch = std::span(words).first(std::min(words.size(), end_page - page));
    pagemap.read_at(page * sizeof(std::uint64_t), std::as_writable_bytes(batch));
    // From the top bit down: present, swapped out, a file's.
    if (std::ranges::any_of(batch,
                            [](auto word) { return word >> 62 != 0 && (word >> 61 & 1) == 0; }))
      return true;
  }
  return false;
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct SignalsBlocked {
    SignalsBlocked() {
      sigset_t all;
      ::sigfillset(&all);
      for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) ::sigdelset(&all, fault);
      ::pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      ::pthread_setname_np(::pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw_errno("start a thread", error.code().value());
  }
}

}  // namespace tensorshm::os
