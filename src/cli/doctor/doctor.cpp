#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/resource.h>
#include <unistd.h>

#include <ranges>
#include <sstream>

#include "backend/devices.hpp"
#include "backend/driver.hpp"
#include "backend/hip/hip.hpp"
#include "cli/commands/commands.hpp"
#include "cli/doctor/isolated.hpp"
#include "cli/doctor/trials.hpp"
#include "cli/terminal/output.hpp"
#include "client/client.hpp"
#include "os/huge_pages.hpp"
#include "os/system_error.hpp"
#include "protocol/directory.hpp"

namespace tensorshm::cli {
namespace {

constexpr std::chrono::seconds check_limit_time{40};
constexpr const char* host_remedy =
    "See that memory and descriptors are to spare, and that no sandbox forbids memfd_create or "
    "Unix sockets.";

/// Prints each finding as it comes, since a sick machine can take long.
class Findings {
 public:
  enum class Verdict : std::uint8_t { ok, note, failed };

  void add(Verdict verdict, std::string_view subject, std::string_view detail,
           std::string_view remedy = {}) {
    constexpr std::array words{"ok", "note", "FAILED"};
    fmt::print("{:7}{}{}{}\n", words.at(static_cast<std::size_t>(verdict)), subject,
               detail.empty() ? "" : ": ", printable(detail));
    if (!remedy.empty()) fmt::print("{:7}{}\n", "", remedy);
    std::fflush(stdout);
    failed_ |= verdict == Verdict::failed;
  }
  bool failed() const { return failed_; }

 private:
  bool failed_ = false;
};

using Verdict = Findings::Verdict;

void check_directory(Findings& findings, const std::filesystem::path& directory) {
  const std::string path = quote(directory.native());
  if (protocol::open_directory(directory, false).fd)
    return findings.add(Verdict::ok, "directory", path);
  std::filesystem::path parent = directory;
  while (!std::filesystem::exists(std::filesystem::symlink_status(parent)))
    parent = parent.parent_path();
  if (::access((parent / ".").c_str(), W_OK | X_OK) != 0) os::throw_errno("make " + path);
  findings.add(Verdict::ok, "directory", path + " will be made");
}

// Handing it some works across users and containers, where /proc would not tell.
void check_daemons_descriptors(Findings& findings, detail::Client& client) {
  constexpr std::size_t wanted = 32;
  const os::Fd any = os::checked_fd(::open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null");
  try {
    client.call(protocol::Status{}, std::vector(wanted, any.get()), Seconds(5));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::system) throw;
    findings.add(Verdict::failed, fmt::format("the daemon lacks {} spare descriptors", wanted),
                 error.what(), "Remove some entries, or start it under a higher `ulimit -Hn`.");
  }
}

void check_daemon(Findings& findings, detail::Client& client) {
  try {
    const std::string release = client.call(protocol::Status{}, {}, Seconds(5)).body.release;
    const bool is_same = release == TENSORSHM_RELEASE;
    findings.add(is_same ? Verdict::ok : Verdict::note, "daemon", "release " + release,
                 is_same ? "" : "`tensorshm restart` moves it to this one, " TENSORSHM_RELEASE ".");
    check_daemons_descriptors(findings, client);
  } catch (const NotFound&) {
    if (protocol::open_directory(client.directory(), false).find(protocol::limits_mark_name)) {
      findings.add(Verdict::failed, "daemon",
                   "none runs, and clients start none, because the last one had limits",
                   "Run `tensorshm serve --limit`, or give the limits up with `tensorshm stop`.");
    } else {
      findings.add(Verdict::ok, "daemon", "none runs, and the first client starts one");
    }
  }
}

void check_store(Findings& findings, const Arguments& arguments) {
  try {
    detail::Client client(running_daemon(arguments));
    check_directory(findings, client.directory());
    check_daemon(findings, client);
  } catch (const std::exception& error) {
    findings.add(Verdict::failed, "store", error.what(),
                 "Mend that, or choose another directory with --dir or TENSORSHM_DIR.");
  }
}

void check_descriptors(Findings& findings) {
  constexpr rlim_t too_few = 256;
  constexpr rlim_t plenty = 16384;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t most = limit.rlim_max;
  findings.add(
      most < too_few  ? Verdict::failed
      : most < plenty ? Verdict::note
                      : Verdict::ok,
      "descriptors",
      fmt::format("a daemon started from here gets {}, for about {} entries", most, most / 2),
      most < plenty ? "Raise `ulimit -Hn`, or LimitNOFILE= in a service unit." : "");
}

void check_huge_pages(Findings& findings) {
  const int refusal = os::try_huge_page();
  if (refusal == 0)
    return findings.add(Verdict::ok, "host pages", "huge, for entries of 2 MiB or more");
  findings.add(
      Verdict::note, "host pages",
      fmt::format("small, since the kernel refuses huge ones ({})", std::strerror(refusal)),
      refusal == EINVAL
          ? "Copies to the host are slower. They need Linux 6.1, and transparent huge "
            "pages that neither shmem_enabled=deny nor the process has turned off."
          : "Copies to the host are slower until more of its memory is free.");
}

void add_gpus(Findings& findings, DeviceKind kind, std::vector<Device>& devices,
              std::string_view remedy) {
  try {
    Isolated lookup([kind] {
      const DeviceKind vendor = backend_for(Device{kind, Device::current}).device().kind;
      std::string names;
      for (Backend* gpu : gpu::Driver::of(vendor).devices()) {
        names +=
            fmt::format("{} {}\n", to_string(gpu->device()), describe_uuid(vendor, gpu->uuid()));
      }
      return names;
    });
    std::istringstream lines(lookup.result(os::Deadline(check_limit_time)));
    std::vector<std::pair<std::string, std::string>> found;
    for (std::string name, uuid; lines >> name >> uuid;) found.emplace_back(name, uuid);
    for (const auto& [name, uuid] : found) {
      if (std::ranges::count(found | std::views::values, uuid) > 1) {
        findings.add(Verdict::failed, name, "another device has the same UUID, " + uuid,
                     "Leave only one of them in CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES.");
        continue;
      }
      findings.add(Verdict::ok, name, uuid);
      devices.push_back(parse_device(name));
    }
  } catch (const Error& error) {
    findings.add(error.code() == ErrorCode::unsupported ? Verdict::note : Verdict::failed, "GPUs",
                 error.what(), remedy);
  }
}

std::vector<Device> find_devices(Findings& findings) {
  std::vector<Device> devices{Device::cpu()};
  add_gpus(findings, DeviceKind::cuda, devices,
           "Only host memory can be shared. If there is a GPU, see that nvidia-smi or rocminfo "
           "finds it here.");
  if (devices.back().kind == DeviceKind::cuda && ::access(hip::device_file, F_OK) == 0) {
    add_gpus(findings, DeviceKind::hip, devices,
             "To use the AMD GPU too, see that rocminfo finds it here.");
  }
  return devices;
}

/// A store for one trial, so that the user's names are left alone.
class ScratchStore {
 public:
  ScratchStore() : path_(std::filesystem::temp_directory_path() / "tensorshm-doctor-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) os::throw_errno("make a directory for a trial");
  }
  ScratchStore(const ScratchStore&) = delete;
  ScratchStore& operator=(const ScratchStore&) = delete;
  ~ScratchStore() {
    try {
      Arguments arguments;
      arguments.directory = path_;
      arguments.force = true;
      run_stop(arguments);
    } catch (const Error&) {
      // None was started.
    }
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  Store connect() const { return Store::connect({.directory = path_}); }

 private:
  std::string path_;
};

// The side that fails first has the cause, and the other would only time out.
std::string run_trial(const Trial& trial, Device device) {
  const ScratchStore scratch;
  const Store keeps_it_running = scratch.connect();
  Isolated first([&] { return trial.side(scratch.connect(), device, true); });
  Isolated second([&] { return trial.side(scratch.connect(), device, false); });
  const os::Deadline deadline(check_limit_time);
  os::poll_until(deadline, [&] { return first.has_answered() || second.has_answered(); });
  if (!first.has_answered()) second.result(deadline);
  std::string remark = first.result(deadline);
  if (!second.is_over()) second.result(deadline);
  return remark;
}

}  // namespace

int run_doctor(const Arguments& arguments) {
  Findings findings;
  findings.add(Verdict::ok, "program",
               fmt::format("release {}, protocol {}", TENSORSHM_RELEASE, protocol::version));
  check_store(findings, arguments);
  check_descriptors(findings);
  check_huge_pages(findings);
  try {
    const ScratchStore can_be_made;
  } catch (const std::exception& error) {
    findings.add(Verdict::failed, "trials", error.what(),
                 "Set TMPDIR to a folder that you may write to.");
    return 1;
  }
  for (const Device device : find_devices(findings)) {
    for (const Trial& trial : trials()) {
      if (trial.needs_gpu && !device.is_gpu()) continue;
      const std::string subject = fmt::format("{} {}", to_string(device), trial.mechanism);
      try {
        const std::string remark = run_trial(trial, device);
        findings.add(remark.empty() ? Verdict::ok : Verdict::note, subject, remark);
      } catch (const Error& error) {
        findings.add(Verdict::failed, subject, error.what(),
                     device.is_gpu() ? trial.gpu_remedy : host_remedy);
      }
    }
  }
  return findings.failed() ? 1 : 0;
}

}  // namespace tensorshm::cli
