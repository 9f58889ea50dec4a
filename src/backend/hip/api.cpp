#include "backend/hip/api.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "backend/hip/hip.hpp"
#include "core/fail.hpp"
#include "os/libraries.hpp"

namespace tensorshm::hip {
namespace {

constexpr Version oldest{5, 2};
constexpr int newest_major = 7;

// Two copies of the runtime in one process know nothing of each other's memory and streams, and
// frameworks bring their own.
void* open_runtime() {
  if (const std::string loaded = os::find_loaded_library(runtime_library); !loaded.empty()) {
    if (void* library = ::dlopen(loaded.c_str(), RTLD_NOW | RTLD_NOLOAD)) return library;
  }
  const char* root = std::getenv("ROCM_PATH");
  for (const std::string& folder :
       {std::string(), fmt::format("{}/lib/", root != nullptr ? root : "/opt/rocm")}) {
    for (int major = newest_major; major >= oldest.major; --major) {
      const std::string name = fmt::format("{}{}.{}", folder, runtime_library, major);
      if (void* library = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    }
  }
  fail<Unsupported>("no HIP runtime of ROCm {} to {} is installed: there is no {}.N; set ROCM_PATH",
                    oldest.major, newest_major, runtime_library);
}

template <class... Parameters>
void refuse_if_absent(hipError_t (*&call)(Parameters...)) {
  if (call == nullptr) call = [](Parameters... /*unused*/) { return hipErrorNotSupported; };
}

}  // namespace

Api::Api() : library(open_runtime()), path(os::find_loaded_library(runtime_library)) {
  const auto resolve = [this]<class Call>(Call& call, const char* name, bool needed) {
    call = reinterpret_cast<Call>(::dlsym(library, name));
    if (call == nullptr && needed) fail<Unsupported>("{} lacks {}; upgrade ROCm", path, name);
  };
// The unevaluated cast compiles only if the headers declare the call with those parameters.
#define TENSORSHM_RESOLVE(name, needed)                                   \
  static_assert(sizeof(static_cast<decltype(this->name)>(&::name)) != 0); \
  resolve(this->name, #name, needed);
#define TENSORSHM_NEEDED(name, ...) TENSORSHM_RESOLVE(name, true)
#define TENSORSHM_OPTIONAL(name, ...) TENSORSHM_RESOLVE(name, false) refuse_if_absent(this->name);
  TENSORSHM_NEEDED(hipGetStreamDeviceId)
  TENSORSHM_NEEDED(hipGetErrorName)
  TENSORSHM_NEEDED(hipGetErrorString)
  TENSORSHM_HIP_CALLS(TENSORSHM_NEEDED)
  TENSORSHM_OPTIONAL_HIP_CALLS(TENSORSHM_OPTIONAL)
#undef TENSORSHM_OPTIONAL
#undef TENSORSHM_NEEDED
#undef TENSORSHM_RESOLVE
  resolve(hipDevicePrimaryCtxGetState, "hipDevicePrimaryCtxGetState", false);

  int number = 0;
  hipError_t status = hipGetDeviceCount(&device_count);
  if (status == hipErrorNotInitialized) gpu::throw_forked("HIP");
  if (status == hipSuccess)
    status = device_count > 0 ? hipRuntimeGetVersion(&number) : hipErrorNoDevice;
  if (status != hipSuccess) {
    [[maybe_unused]] const hipError_t cleared = hipGetLastError();
    fail<Unsupported>(
        "HIP finds no AMD GPU: {}; see that this user may open {} and /dev/dri, or use "
        "device='cpu'",
        describe(status), device_file);
  }
  version = {number / 10'000'000, number / 100'000 % 100};
  if (version < oldest || version.major > newest_major) {
    fail<Unsupported>("{} is HIP {}.{}, and this release speaks to versions from {}.{} to {}.x",
                      path, version.major, version.minor, oldest.major, oldest.minor, newest_major);
  }
}

std::string Api::describe(int status) const {
  const auto error = static_cast<hipError_t>(status);
  const std::string_view name = hipGetErrorName(error);
  const std::string_view meaning = hipGetErrorString(error);
  return name == meaning ? std::string(name) : fmt::format("{} ({})", meaning, name);
}

}  // namespace tensorshm::hip
