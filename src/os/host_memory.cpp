#include "os/host_memory.hpp"

#include <fcntl.h>

#include <array>
#include <cstdlib>
#include <mutex>
#include <sstream>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "os/system_error.hpp"
#include "os/wait.hpp"

namespace tensorshm::os {
namespace {

namespace fs = std::filesystem;

/// Where one version of cgroups keeps its figures.
struct CgroupFiles {
  const char* controller;  ///< As /proc/self/cgroup names it.
  const char* mount;
  const char* limit;
  const char* swap_limit;
  bool swap_limit_has_memory;
  std::array<const char*, 4> unreclaimable;  ///< In memory.stat.
};

constexpr std::array<CgroupFiles, 2> cgroup_versions{
    {{"::",
      "sys/fs/cgroup",
      "memory.max",
      "memory.swap.max",
      false,
      {"anon ", "shmem ", "pagetables ", "slab_unreclaimable "}},
     {"memory:",
      "sys/fs/cgroup/memory",
      "memory.limit_in_bytes",
      "memory.memsw.limit_in_bytes",
      true,
      {"total_rss ", "total_shmem "}}}};

std::string read_lines(const fs::path& file) { return '\n' + read_small_file(file, 8192); }

/// What follows `name` at the start of a line.
std::optional<std::uint64_t> number_after(const std::string& lines, const char* name) {
  const std::string start = fmt::format("\n{}", name);
  const std::size_t at = lines.find(start);
  if (at == std::string::npos) return std::nullopt;
  return std::strtoull(lines.c_str() + at + start.size(), nullptr, 10);
}

/// Nothing for a missing file, and for "max" and version 1's way of saying that.
std::optional<std::uint64_t> read_limit(const fs::path& file) {
  const std::uint64_t unlimited = std::uint64_t{1} << 62;
  std::uint64_t bytes = 0;
  const bool is_number = static_cast<bool>(std::istringstream(read_small_file(file, 32)) >> bytes);
  return is_number && bytes < unlimited ? std::optional(bytes) : std::nullopt;
}

std::optional<std::uint64_t> room_in(const fs::path& cgroup, const CgroupFiles& files,
                                     std::uint64_t swap_bytes) {
  const std::optional<std::uint64_t> limit = read_limit(cgroup / files.limit);
  if (!limit) return std::nullopt;
  if (const auto allowed = swap_bytes != 0 ? read_limit(cgroup / files.swap_limit) : std::nullopt) {
    swap_bytes = std::min(swap_bytes, *allowed - (files.swap_limit_has_memory ? *limit : 0));
  }
  // The kernel's own records of the new memory are charged too.
  std::uint64_t used = std::min<std::uint64_t>(*limit / 64, 64 << 20);
  const std::string report = read_lines(cgroup / "memory.stat");
  for (const char* field : files.unreclaimable) {
    if (field != nullptr) used += number_after(report, field).value_or(0);
  }
  return *limit - std::min(*limit, used) + swap_bytes;
}

/// Relative to `mount`, which in a container may start some way down the process's path.
fs::path own_cgroup(const std::string& memberships, const CgroupFiles& files,
                    const fs::path& mount) {
  const std::size_t line = memberships.find(files.controller);
  if (line == std::string::npos) return {};
  const std::size_t start = memberships.find('/', line) + 1;
  std::string path = memberships.substr(start, memberships.find('\n', start) - start);
  for (std::error_code ignored; !path.empty() && !fs::exists(mount / path, ignored);) {
    path.erase(0, std::min(path.find('/'), path.size() - 1) + 1);
  }
  return path;
}

/// A part of what the last reading showed, for small allocations to draw on.
struct Allowance {
  std::mutex mutex;
  std::uint64_t bytes = 0;
  Clock::time_point ends;
};

}  // namespace

std::optional<HostRoom> find_host_room(const fs::path& root) {
  const std::string host = read_lines(root / "proc/meminfo");
  const std::uint64_t swap_bytes = number_after(host, "SwapFree:").value_or(0) << 10;
  std::optional<HostRoom> least;
  if (const auto kibibytes = number_after(host, "MemAvailable:"))
    least = {(*kibibytes << 10) + swap_bytes};
  const std::string memberships = read_lines(root / "proc/self/cgroup");
  for (const CgroupFiles& files : cgroup_versions) {
    const fs::path mount = root / files.mount;
    for (fs::path path = own_cgroup(memberships, files, mount);; path = path.parent_path()) {
      const auto room = room_in(mount / path, files, swap_bytes);
      if (room && (!least || *room < least->bytes)) least = {*room, '/' + path.native()};
      if (path.empty()) break;
    }
  }
  return least;
}

void check_host_room(std::uint64_t bytes) {
  auto& allowance = process_wide<Allowance>();
  const std::lock_guard lock(allowance.mutex);
  if (bytes <= allowance.bytes && Clock::now() < allowance.ends) {
    allowance.bytes -= bytes;
    return;
  }
  const std::optional<HostRoom> room = find_host_room();
  if (!room) return;
  if (bytes > room->bytes) {
    allowance.bytes = 0;
    fail<OutOfMemory>("cannot allocate {} on the host, which has {} available{}",
                      format_bytes(bytes), format_bytes(room->bytes),
                      room->cgroup.empty() ? "" : " to the cgroup " + quote(room->cgroup));
  }
  // Other processes draw on the same memory meanwhile.
  allowance.bytes = std::min<std::uint64_t>((room->bytes - bytes) / 64, 8 << 20);
  allowance.ends = Clock::now() + std::chrono::milliseconds(100);
}

void allocate_pages(const Fd& memfd) {
  // A signal undoes the whole of a call, so each is short.
  constexpr std::uint64_t step_bytes = 2 << 20;
  const std::uint64_t size = memfd.size_bytes();
  if (memfd.allocated_bytes() >= size) return;
  for (std::uint64_t at = 0; at < size; at += step_bytes) {
    const int status = retry_interrupted([&] {
      return ::fallocate(memfd.get(), 0, static_cast<off_t>(at),
                         static_cast<off_t>(std::min(step_bytes, size - at)));
    });
    if (status != 0 && errno == EOPNOTSUPP) return;  // Some sandboxes lack it.
    if (status != 0) throw_errno("allocate host memory", errno == ENOSPC ? ENOMEM : errno);
  }
}

}  // namespace tensorshm::os
