// A library for LD_PRELOAD that makes tensorshm's own calls for resources fail at random: those to
// the system, and those to whichever CUDA driver it opens. Everybody else's calls pass through.
// It also counts what tensorshm takes from that driver and gives back.

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <utility>

namespace {

/// A file that the supervisor maps too.
struct Dial {
  std::atomic<std::uint64_t> one_in;  // 0 turns the faults off.
  std::atomic<std::uint64_t> system_faults;
  std::atomic<std::uint64_t> driver_faults;
};

Dial* dial = nullptr;
std::atomic<std::uint64_t> draws{0};
std::atomic<std::uint64_t> own_faults{0};

void* real_dlsym(void* library, const char* name) {
  static const auto real = [] {
    void* found = ::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    if (found == nullptr) found = ::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return reinterpret_cast<void* (*)(void*, const char*)>(found);
  }();
  return real(library, name);
}

bool called_by_tensorshm() {
  std::array<void*, 8> frames{};
  const int count = ::backtrace(frames.data(), frames.size());
  for (int i = 0; i < count; ++i) {
    Dl_info info{};
    if (::dladdr(frames[i], &info) == 0) return false;
    std::string_view file = info.dli_fname;
    file.remove_prefix(file.rfind('/') + 1);
    if (file.starts_with("libfaults") || file.starts_with("libstdc++")) continue;
    return file.starts_with("libtensorshm") || file.starts_with("tensorshm");
  }
  return false;
}

bool strikes(std::atomic<std::uint64_t> Dial::* count) {
  const std::uint64_t one_in = dial != nullptr ? dial->one_in.load() : 0;
  if (one_in == 0) return false;
  std::uint64_t draw = draws += 0x9e3779b97f4a7c15;
  draw = (draw ^ draw >> 31) * 0xbf58476d1ce4e5b9;
  if ((draw >> 32) % one_in != 0 || !called_by_tensorshm()) return false;
  ++(dial->*count);
  ++own_faults;
  return true;
}

bool fails_with(int error) {
  if (!strikes(&Dial::system_faults)) return false;
  errno = error;
  return true;
}

/// In the order of DRIVER_RESOURCES in board.py.
enum Resource {
  handles,
  mappings,
  ranges,
  allocations,
  imports,
  pins,
  events,
  streams,
  modules,
  none
};
std::array<std::atomic<std::int64_t>, none + 1> in_use{};

struct DriverCall {
  std::string_view name;
  Resource resource = none;
  /// Calls that give something back never fail, as nobody could recover from that.
  int change = 1;
};
constexpr auto driver_calls = std::to_array<DriverCall>({
    {"cuMemCreate", handles},
    {"cuMemImportFromShareableHandle", handles},
    {"cuMemRelease", handles, -1},
    {"cuMemMap", mappings},
    {"cuMemUnmap", mappings, -1},
    {"cuMemAddressReserve", ranges},
    {"cuMemAddressFree", ranges, -1},
    {"cuMemAlloc", allocations},
    {"cuMemFree", allocations, -1},
    {"cuIpcOpenMemHandle", imports},
    {"cuIpcCloseMemHandle", imports, -1},
    {"cuMemHostRegister", pins},
    {"cuMemHostUnregister", pins, -1},
    {"cuEventCreate", events},
    {"cuEventDestroy", events, -1},
    {"cuStreamCreate", streams},
    {"cuModuleLoadData", modules},
    {"cuMemExportToShareableHandle"},
    {"cuMemSetAccess"},
    {"cuMemcpyAsync"},
});
constexpr int driver_out_of_memory = 2;

// A handle is passed by value, on the stack. The other calls take at most six words, in registers.
struct Handle {
  std::array<char, 64> bytes;
};
std::array<void*, driver_calls.size()> driver_entries{};

template <std::size_t index, class... Arguments>
int call_driver(Arguments... arguments) {
  constexpr DriverCall call = driver_calls[index];
  if (call.change > 0 && strikes(&Dial::driver_faults)) return driver_out_of_memory;
  const int status = reinterpret_cast<int (*)(Arguments...)>(driver_entries[index])(arguments...);
  if (status == 0) in_use[call.resource] += call.change;
  return status;
}

template <std::size_t index>
void* wrapper() {
  if constexpr (driver_calls[index].name == "cuIpcOpenMemHandle") {
    return reinterpret_cast<void*>(&call_driver<index, void*, Handle, unsigned>);
  } else {
    return reinterpret_cast<void*>(&call_driver<index, void*, void*, void*, void*, void*, void*>);
  }
}

using Finder = int (*)(const char*, void**, int, std::uint64_t, void*);
Finder driver_finder = nullptr;

int find_in_driver(const char* name, void** entry, int version, std::uint64_t flags, void* found) {
  const int status = driver_finder(name, entry, version, flags, found);
  const auto wrap = [&](std::size_t index, void* replacement) {
    if (driver_calls[index].name == name)
      driver_entries[index] = std::exchange(*entry, replacement);
  };
  [&]<std::size_t... index>(std::index_sequence<index...>) {
    (wrap(index, wrapper<index>()), ...);
  }(std::make_index_sequence<driver_calls.size()>());
  return status;
}

}  // namespace

// What the next library has under that name.
#define REAL(name) reinterpret_cast<decltype(&(name))>(real_dlsym(RTLD_NEXT, #name))

// The system's headers give the parameters reserved names.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

/// Has this process follow the dial in a file.
void faults_start(const char* path, std::uint64_t seed) {
  const int file = ::open(path, O_RDWR | O_CLOEXEC);
  void* mapped = ::mmap(nullptr, sizeof(Dial), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) std::abort();
  ::close(file);
  draws = seed << 32;
  dial = static_cast<Dial*>(mapped);
}

/// How many of a Resource tensorshm has from the driver.
int faults_in_use(int resource) { return static_cast<int>(in_use.at(resource)); }

std::uint64_t faults_so_far() { return own_faults; }

[[gnu::constructor]] static void start_if_asked() {
  if (const char* path = std::getenv("FAULTS_DIAL")) faults_start(path, ::getpid());
}

void* dlsym(void* library, const char* name) noexcept {
  void* found = real_dlsym(library, name);
  if (found == nullptr || std::string_view(name) != "cuGetProcAddress_v2" || !called_by_tensorshm())
    return found;
  driver_finder = reinterpret_cast<Finder>(found);
  return reinterpret_cast<void*>(&find_in_driver);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const auto mode = va_arg(rest, mode_t);  // NOLINT(clang-analyzer-valist.Uninitialized)
  va_end(rest);
  return fails_with(ENFILE) ? -1 : REAL(open)(path, flags, mode);
}

void* mmap(void* at, size_t bytes, int protection, int flags, int fd, off_t offset) noexcept {
  return fails_with(ENOMEM) ? MAP_FAILED : REAL(mmap)(at, bytes, protection, flags, fd, offset);
}

int memfd_create(const char* label, unsigned flags) noexcept {
  return fails_with(ENFILE) ? -1 : REAL(memfd_create)(label, flags);
}

int pipe2(int* ends, int flags) noexcept {
  return fails_with(ENFILE) ? -1 : REAL(pipe2)(ends, flags);
}

int eventfd(unsigned count, int flags) noexcept {
  return fails_with(ENFILE) ? -1 : REAL(eventfd)(count, flags);
}

int socket(int domain, int type, int protocol) noexcept {
  return fails_with(ENFILE) ? -1 : REAL(socket)(domain, type, protocol);
}

ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  return fails_with(ENOBUFS) ? -1 : REAL(sendmsg)(fd, message, flags);
}

int epoll_ctl(int queue, int operation, int fd, epoll_event* event) noexcept {
  if (operation == EPOLL_CTL_ADD && fails_with(ENOSPC)) return -1;
  return REAL(epoll_ctl)(queue, operation, fd, event);
}

ssize_t pread(int fd, void* to, size_t bytes, off_t offset) {
  return fails_with(EIO) ? -1 : REAL(pread)(fd, to, bytes, offset);
}

ssize_t pwrite(int fd, const void* from, size_t bytes, off_t offset) {
  return fails_with(ENOSPC) ? -1 : REAL(pwrite)(fd, from, bytes, offset);
}

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                   void* argument) noexcept {
  return fails_with(EAGAIN) ? EAGAIN : REAL(pthread_create)(thread, attributes, body, argument);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
