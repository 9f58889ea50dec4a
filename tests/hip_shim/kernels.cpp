// hipRTC and modules. Its compiler knows the library's sources, and has their PTX ready.

#include <cstring>
#include <string_view>

#include "delta_kernels_ptx.hpp"
#include "delta_kernels_source.hpp"
#include "group_kernels_ptx.hpp"
#include "group_kernels_source.hpp"
#include "kernels_ptx.hpp"
#include "kernels_source.hpp"
#include "shim.hpp"

using namespace shim;

extern "C" {

int hiprtcCreateProgram(const char** program, const char* source, const char*, int, const char**,
                        const char**) {
  *program = nullptr;
  if (std::string_view(source) == kernels_source) *program = kernels_ptx;
  if (std::string_view(source) == group_kernels_source) *program = group_kernels_ptx;
  if (std::string_view(source) == delta_kernels_source) *program = delta_kernels_ptx;
  return *program != nullptr ? 0 : 1;
}

int hiprtcDestroyProgram(const char** /*program*/) { return 0; }

int hiprtcCompileProgram(const char* /*program*/, int /*count*/, const char** /*options*/) {
  return 0;
}

int hiprtcGetCodeSize(const char* program, std::size_t* bytes) {
  *bytes = std::strlen(program) + 1;
  return 0;
}

int hiprtcGetCode(const char* program, char* out) {
  std::memcpy(out, program, std::strlen(program) + 1);
  return 0;
}
}

hipError_t hipModuleLoadData(hipModule_t* out, const void* code) {
  return run([&] { return cuModuleLoadData(reinterpret_cast<CUmodule*>(out), code); });
}

hipError_t hipModuleGetFunction(hipFunction_t* out, hipModule_t module, const char* name) {
  return run([&] {
    return cuModuleGetFunction(reinterpret_cast<CUfunction*>(out),
                               reinterpret_cast<CUmodule>(module), name);
  });
}

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** arguments, void** extra) {
  return run([&] {
    return cuLaunchKernel(reinterpret_cast<CUfunction>(kernel), grid_x, grid_y, grid_z, block_x,
                          block_y, block_z, shared_bytes, native(stream), arguments, extra);
  });
}
