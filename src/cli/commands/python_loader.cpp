#include "cli/commands/python_loader.hpp"

#include <spawn.h>
#include <sys/auxv.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm::cli {
namespace {

// Python puts the current folder first on its path, and that may be a downloaded model's.
constexpr const char* load_script = R"(
import sys
sys.path = [it for it in sys.path if it]
beside_program, directory, name, path, device, evictable = sys.argv[1:]
sys.path += filter(None, [beside_program])
try:
    import tensorshm
except ImportError:
    sys.exit(f"tensorshm: this file takes the Python package to read, which {sys.executable} lacks")
try:
    tensorshm.connect(directory).load(name, path, device=device, evictable=evictable)
except tensorshm.Error as error:
    sys.exit(f"tensorshm: {error}")
except KeyboardInterrupt:
    sys.exit(130)
)";

/// That of the environment whose command this is, else the one on PATH.
std::string find_python() {
  const std::filesystem::path invoked = reinterpret_cast<const char*>(::getauxval(AT_EXECFN));
  const std::string beside = invoked.parent_path() / "python3";
  return ::access(beside.c_str(), X_OK) == 0 ? beside : "python3";
}

/// The folder that has the package, if this is the program inside it.
std::string site_of_package() {
  std::error_code ignored;
  const auto package =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  return std::filesystem::exists(package / "__init__.py", ignored) ? package.parent_path() : "";
}

}  // namespace

bool load_with_python(const Store& store, const std::string& name, const std::string& path,
                      Device device, bool evictable) {
  std::array<std::string, 9> words{find_python(),         "-c", load_script, site_of_package(),
                                   store.directory(),     name, path,        to_string(device),
                                   evictable ? "yes" : ""};
  std::array<char*, words.size() + 1> argv{};
  for (std::size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  pid_t child = 0;
  if (::posix_spawnp(&child, argv[0], nullptr, nullptr, argv.data(), environ) != 0) {
    fail<Unsupported>("{} takes Python to read, and there is no python3; convert it to safetensors",
                      quote(path));
  }
  int status = 0;
  while (::waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFSIGNALED(status)) {
    fail<FormatError>("cannot load {}: Python was ended by signal {}", quote(path),
                      WTERMSIG(status));
  }
  return status == 0;
}

}  // namespace tensorshm::cli
