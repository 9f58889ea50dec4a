#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "os/fd.hpp"

// A memfd of any size can be made, and the kernel kills some process when too many of its pages are
// touched. These turn that into an error.

namespace tensorshm::os {

struct HostRoom {
  std::uint64_t bytes = 0;
  std::string cgroup{};  ///< The one whose limit is nearest, unless the host itself is fuller.
};

/// What this process can still get without the kernel killing someone, if that can be found out.
/// `root` has /proc and /sys.
std::optional<HostRoom> find_host_room(const std::filesystem::path& root = "/");

/// Throws OutOfMemory unless there is that much. Small amounts share a recent reading.
void check_host_room(std::uint64_t bytes);

/// Gives a memfd the pages that it lacks, so that this process is charged for them, and not the
/// first one to read them.
void allocate_pages(const Fd& memfd);

}  // namespace tensorshm::os
