#include "backend/hip/compiler.hpp"

#include <dlfcn.h>

#include <array>
#include <filesystem>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "delta_kernels_source.hpp"
#include "group_kernels_source.hpp"
#include "kernels_source.hpp"

namespace tensorshm::hip {
namespace {

/// It was a part of the runtime at first, and is a library beside it now.
void* open_compiler(const Api& api) {
  const std::filesystem::path folder = std::filesystem::path(api.path).parent_path();
  const std::string name = fmt::format("libhiprtc.so.{}", api.version.major);
  for (const std::filesystem::path& path : {folder / name, folder / "libhiprtc.so"}) {
    if (void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  if (::dlsym(api.library, "hiprtcCreateProgram") != nullptr) return api.library;
  fail<Unsupported>("strided copies, groups and deltas need {} beside {}; install ROCm's hipRTC",
                    name, api.path);
}

class Program {
 public:
  Program(void* library, const char* source) : library_(library) {
    if (call("hiprtcCreateProgram", &handle_, source, "tensorshm.cu", 0, nullptr, nullptr) != 0) {
      fail<DeviceError>("hipRTC cannot start");
    }
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { call("hiprtcDestroyProgram", &handle_); }

  bool compile() const {
    std::array options{"-std=c++17", "-O3"};
    return call("hiprtcCompileProgram", handle_, int{options.size()}, options.data()) == 0;
  }

  std::vector<char> get(const std::string& getter) const {
    std::size_t size = 0;
    call((getter + "Size").c_str(), handle_, &size);
    std::vector<char> bytes(size + 1);
    call(getter.c_str(), handle_, bytes.data());
    return bytes;
  }

 private:
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const noexcept {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(::dlsym(library_, name));
    return function != nullptr ? function(arguments...) : -1;
  }

  void* library_;
  void* handle_ = nullptr;
};

}  // namespace

std::vector<char> compile(const Api& api, gpu::Module module) {
  constexpr std::array sources{kernels_source, group_kernels_source, delta_kernels_source};
  const Program program(open_compiler(api), sources.at(static_cast<std::size_t>(module)));
  if (!program.compile()) {
    fail<Unsupported>("hipRTC cannot compile tensorshm's kernels for this GPU: {}",
                      printable(program.get("hiprtcGetProgramLog").data()));
  }
  return program.get("hiprtcGetCode");
}

}  // namespace tensorshm::hip
