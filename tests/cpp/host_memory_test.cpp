#include "os/host_memory.hpp"

#include <fmt/format.h>

#include <fstream>

#include "rig.hpp"

namespace tensorshm::test {

/// A machine with 64 GiB available, as /proc and /sys would show it.
class HostRoomTest : public StoreTest {
 protected:
  static constexpr std::uint64_t gib = 1 << 30;

  HostRoomTest() { write("proc/meminfo", "MemTotal: 1 kB\nMemAvailable: 67108864 kB\n"); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((folder / path).parent_path());
    std::ofstream(folder / path) << text;
  }
  /// In GiB, rounded up past the margin for the kernel's own records.
  std::pair<std::uint64_t, std::string> room() const {
    const os::HostRoom found = os::find_host_room(folder).value_or(os::HostRoom{});
    return {(found.bytes + gib - 1) / gib, found.cgroup};
  }
  static auto is(std::uint64_t gibibytes, std::string cgroup) {
    return std::pair(gibibytes, std::move(cgroup));
  }
};

TEST_F(HostRoomTest, TheTightestOfNestedVersion2CgroupsCounts) {
  write("proc/self/cgroup", "0::/slurm/job/step\n");
  write("sys/fs/cgroup/slurm/job/step/memory.max", "max\n");
  EXPECT_EQ(room(), is(64, ""));
  write("sys/fs/cgroup/slurm/job/memory.max", std::to_string(8 * gib));
  write("sys/fs/cgroup/slurm/job/memory.stat",
        fmt::format("anon {0}\nfile {1}\nshmem {0}\ninactive_anon {1}\n", gib, 5 * gib));
  EXPECT_EQ(room(), is(6, "/slurm/job"));
  write("sys/fs/cgroup/slurm/memory.max", std::to_string(32 * gib));
  write("sys/fs/cgroup/slurm/memory.stat", fmt::format("anon {}\n", 29 * gib));
  EXPECT_EQ(room(), is(3, "/slurm"));
}

TEST_F(HostRoomTest, Version1CountsWithTheSwapThatItAllows) {
  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", std::to_string(8 * gib));
  write("sys/fs/cgroup/memory/job/memory.memsw.limit_in_bytes", std::to_string(9 * gib));
  write("sys/fs/cgroup/memory/job/memory.stat",
        fmt::format("rss 1\ntotal_rss_huge 1\ntotal_rss {0}\ntotal_shmem {0}\n", gib));
  EXPECT_EQ(room(), is(6, "/job"));
  write("proc/meminfo", "MemAvailable: 67108864 kB\nSwapFree: 4194304 kB\n");
  EXPECT_EQ(room(), is(7, "/job"));
}

TEST_F(HostRoomTest, AContainerThatSeesOnlyTheEndOfItsPathFindsItsCgroups) {
  write("proc/self/cgroup", "0::/docker/abc/job\n");
  write("sys/fs/cgroup/memory.max", std::to_string(4 * gib));
  EXPECT_EQ(room(), is(4, "/"));
  write("sys/fs/cgroup/job/memory.max", std::to_string(2 * gib));
  EXPECT_EQ(room(), is(2, "/job"));
}

}  // namespace tensorshm::test
