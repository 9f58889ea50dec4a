#include <fmt/format.h>
#include <unistd.h>

#include "backend/devices.hpp"
#include "cli/commands/commands.hpp"
#include "cli/commands/python_loader.hpp"
#include "core/text.hpp"
#include "formats/checkpoint.hpp"
#include "os/wait.hpp"
#include "tensorshm/checkpoint.hpp"

namespace tensorshm::cli {
namespace {

/// A file's stem, a folder's name, or a hub id as it is.
std::string default_name(const std::string& given) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (!fs::exists(given, ignored)) return given;
  if (fs::is_directory(given, ignored)) return fs::canonical(given, ignored).filename();
  const std::string file = fs::path(given).filename();
  const std::size_t index_suffix = file.rfind(".safetensors.index.json");
  const std::string stem = index_suffix != std::string::npos ? file.substr(0, index_suffix)
                                                             : fs::path(file).stem().string();
  // Nearly every model's file is called that.
  return stem == "model" ? default_name(fs::absolute(given, ignored).parent_path()) : stem;
}

/// Draws on stderr if that is a terminal, and wipes the line at the end.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (shown_) std::fputs("\r\x1b[K", stderr);
  }

  void update(std::uint64_t done_bytes, std::uint64_t total_bytes) {
    if (!shown_ || os::Clock::now() < next_) return;
    next_ = os::Clock::now() + std::chrono::milliseconds(50);
    constexpr std::size_t width = 30;
    fmt::print(stderr, "\r[{:{}}] {} of {}\x1b[K",
               std::string(width * done_bytes / total_bytes, '#'), width, format_bytes(done_bytes),
               format_bytes(total_bytes));
  }

 private:
  bool shown_ = ::isatty(STDERR_FILENO) == 1;
  os::Clock::time_point next_;
};

}  // namespace

int run_load(const Arguments& arguments) {
  const std::string name = arguments.name.empty() ? default_name(arguments.path) : arguments.name;
  const Store store = Store::connect({.directory = arguments.directory});
  const Device device =
      backend_or_default(arguments.device.empty() ? std::nullopt
                                                  : std::optional(parse_device(arguments.device)))
          .device();
  check_outlives_creator(backend_for(device), "an entry",
                         "pass --device cpu, or load it from a program with transient=True");
  const os::Clock::time_point start = os::Clock::now();
  std::uint64_t bytes = 0;
  std::uint64_t version = 0;
  if (formats::find_foreign(arguments.path)) {
    if (!load_with_python(store, name, arguments.path, device, arguments.evictable)) return 1;
    for (const EntryInfo& info : store.list(name)) {
      if (info.name == name) std::tie(version, bytes) = std::pair(info.version, info.nbytes);
    }
  } else {
    ProgressBar bar;
    version =
        load(store, name, arguments.path, {.device = device, .evictable = arguments.evictable},
             [&](auto done, auto total) {
               bytes = total;
               bar.update(done, total);
             });
  }
  fmt::print("loaded {} version {}: {} on {} in {:.2f} s\n", quote(name), version,
             format_bytes(bytes), to_string(device), Seconds(os::Clock::now() - start).count());
  return 0;
}

}  // namespace tensorshm::cli
