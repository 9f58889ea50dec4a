// Raw IPC handles. One names a descriptor of its exporter, so it ends with that process.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "state.hpp"

namespace standin {
namespace {

struct RawHandle {
  std::uint64_t bytes;
  std::uint64_t inode;
  int pid;
  int fd;
  long physical;
};

std::uint64_t inode_of(int fd) {
  struct stat status{};
  return ::fstat(fd, &status) == 0 ? status.st_ino : 0;
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  return enter(Needs::context, [&](Lock&) {
    const auto found = find_mapped(address);
    if (found == state().mapped.end()) return CUDA_ERROR_NOT_FOUND;
    *base = found->first;
    *bytes = found->second.bytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) {
  return enter(Needs::context, [&](Lock&) {
    const auto found = find_mapped(address);
    if (found == state().mapped.end() || found->second.plain_fd < 0)
      return CUDA_ERROR_INVALID_VALUE;
    const Mapped& plain = found->second;
    const RawHandle handle{plain.bytes, inode_of(plain.plain_fd), ::getpid(), plain.plain_fd,
                           plain.allocation->physical};
    *out = {};
    std::memcpy(out, &handle, sizeof handle);
    return CUDA_SUCCESS;
  });
}

// Stricter than the real driver, which counts opens: a second one in a context is an error here.
CUresult cuIpcOpenMemHandle(CUdeviceptr* base, CUipcMemHandle raw, unsigned flags) {
  return enter(Needs::context, [&](Lock&) {
    RawHandle handle{};
    std::memcpy(&handle, &raw, sizeof handle);
    if (handle.pid == ::getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (handle.physical != current_context()->physical) {
      if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
      if (!are_peers(current_context()->physical, static_cast<int>(handle.physical)))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    }
    for (const auto& [address, mapping] : state().mapped) {
      if (mapping.opened_in == current_context() && mapping.id == handle.inode)
        return CUDA_ERROR_ALREADY_MAPPED;
    }
    const std::string path =
        "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
    const int fd = handle.pid > 0 && handle.fd > 2 ? ::open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0) return CUDA_ERROR_INVALID_VALUE;
    std::shared_ptr<Allocation> allocation;
    if (inode_of(fd) == handle.inode)
      allocation = std::make_shared<Allocation>(fd, handle.bytes, handle.physical);
    ::close(fd);
    if (!allocation) return CUDA_ERROR_INVALID_VALUE;
    *base = reserve(handle.bytes);
    Mapped& mapping =
        state().mapped[*base] = {allocation, handle.bytes, {}, -1, handle.inode, current_context()};
    mapping.access.at(current_context()->ordinal) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    ++state().counts["raw opens"];
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  return enter(Needs::nothing, [&](Lock&) {
    const auto found = state().mapped.find(base);
    if (found == state().mapped.end() || found->second.opened_in != current_context()) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    ++state().counts["raw closes"];
    return unreserve(base, state().mapped.extract(found).mapped().bytes);
  });
}
