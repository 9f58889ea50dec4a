// A build tool: embed_ptx NVRTC_LIBRARY KERNELS.cu OUTPUT.hpp
// NVIDIA's wheels carry NVRTC but no nvcc, and this needs neither's headers.

#include <dlfcn.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>

namespace {

class Nvrtc {
 public:
  explicit Nvrtc(const char* path) : library_(::dlopen(path, RTLD_NOW)) {
    if (library_ == nullptr) throw std::runtime_error(::dlerror());
  }

  template <class... Args>
  int call(const std::string& name, Args... args) const {
    void* function = ::dlsym(library_, name.c_str());
    if (function == nullptr) throw std::runtime_error("NVRTC lacks " + name);
    return reinterpret_cast<int (*)(Args...)>(function)(args...);
  }

  std::string text(const std::string& getter, void* program) const {
    std::size_t size = 1;
    call(getter + "Size", program, &size);
    std::string out(size, '\0');
    call(getter, program, out.data());
    out.pop_back();
    return out;
  }

 private:
  void* library_;
};

std::string compile(const Nvrtc& nvrtc, const std::filesystem::path& path) {
  int major = 0;
  int minor = 0;
  nvrtc.call("nvrtcVersion", &major, &minor);
  if (major != 12 || minor != 0) {
    std::cout << "note: these kernels need a driver for CUDA " << major << '.' << minor << '\n';
  }
  std::ostringstream source;
  source << std::ifstream(path).rdbuf();
  void* program = nullptr;
  nvrtc.call("nvrtcCreateProgram", &program, source.str().c_str(), path.filename().c_str(), 0,
             nullptr, nullptr);
  const std::string include = "-I" + path.parent_path().parent_path().string();
  const std::array options{major < 13 ? "-arch=compute_52" : "-arch=compute_75", "-std=c++17",
                           include.c_str()};
  if (nvrtc.call("nvrtcCompileProgram", program, int{options.size()}, options.data()) != 0) {
    throw std::runtime_error(nvrtc.text("nvrtcGetProgramLog", program));
  }
  return nvrtc.text("nvrtcGetPTX", program);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 4) throw std::runtime_error("usage: embed_ptx NVRTC_LIBRARY KERNELS.cu OUTPUT.hpp");
    const std::string ptx = compile(Nvrtc(argv[1]), argv[2]);
    std::ofstream out(argv[3]);
    out << "#pragma once\ninline constexpr const char* "
        << std::filesystem::path(argv[3]).stem().string() << " = R\"ptx(" << ptx << ")ptx\";\n";
    return out.flush() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
