// Allocations, address ranges and mappings.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

#include "state.hpp"

namespace standin {
namespace {

struct Handle {
  std::shared_ptr<Allocation> allocation;
  int fd = -1;  // An imported handle has none, and cannot be exported again.
};

bool has_exported = false;

Handle* handle_of(CUmemGenericAllocationHandle value) { return reinterpret_cast<Handle*>(value); }

CUresult make_handle(CUmemGenericAllocationHandle* out, Handle handle) {
  *out = reinterpret_cast<CUmemGenericAllocationHandle>(new Handle(std::move(handle)));
  ++state().counts["handles"];
  return CUDA_SUCCESS;
}

const char* shared_size() { return std::getenv("STANDIN_BYTES"); }

std::size_t total_bytes() {
  return shared_size() != nullptr ? std::stoull(shared_size()) : device_bytes;
}

/// It tells an importer where an allocation is.
std::string label_of(int physical) {
  return "standin-gpu" + std::to_string(physical) +
         (shared_size() != nullptr ? std::string("-of-") + shared_size() : "");
}

/// What any process has a descriptor or a mapping of.
std::size_t bytes_in_all_processes(int physical) {
  namespace fs = std::filesystem;
  const std::string label = label_of(physical) + " (deleted)";
  std::map<ino_t, std::size_t> sizes;
  std::error_code gone;
  for (fs::directory_iterator process("/proc"), end; process != end; process.increment(gone)) {
    for (fs::directory_iterator fd(process->path() / "fd", gone); fd != end; fd.increment(gone)) {
      struct stat status{};
      if (fs::read_symlink(*fd, gone).native().ends_with(label) &&
          ::stat(fd->path().c_str(), &status) == 0)
        sizes[status.st_ino] = status.st_size;
    }
    std::ifstream maps(process->path() / "maps");
    for (std::string line; std::getline(maps, line);) {
      if (!line.ends_with(label)) continue;
      std::size_t start = 0;
      std::size_t stop = 0;
      ino_t inode = 0;
      std::string skipped;
      char dash = 0;
      std::istringstream(line) >> std::hex >> start >> dash >> stop >> skipped >> skipped >>
          skipped >> std::dec >> inode;
      sizes[inode] = stop - start;
    }
  }
  std::size_t bytes = 0;
  for (const auto& [inode, size] : sizes) bytes += size;
  return std::min(bytes, total_bytes());
}

std::size_t used_bytes(int physical) {
  if (shared_size() != nullptr) return bytes_in_all_processes(physical);
  std::set<const Allocation*> seen;
  std::size_t bytes = 0;
  for (const auto& [address, mapping] : state().mapped) {
    const Allocation* allocation = mapping.allocation.get();
    if (allocation->physical == physical && seen.insert(allocation).second)
      bytes += allocation->bytes;
  }
  return bytes;
}

Handle allocate(std::size_t bytes, int physical, bool for_rdma) {
  if (bytes > total_bytes() - used_bytes(physical)) return {};
  const int fd = ::memfd_create(label_of(physical).c_str(), MFD_CLOEXEC);
  if (fd < 0 || ::ftruncate(fd, static_cast<off_t>(bytes)) != 0) return {};
  Handle handle{std::make_shared<Allocation>(fd, bytes, physical, for_rdma), fd};
  std::memset(handle.allocation->shadow, 0xA5, std::min<std::size_t>(bytes, 64 << 10));
  return handle;
}

int ordinal_of(int physical) {
  for (const CUctx_st& context : state().contexts) {
    if (context.physical == physical) return context.ordinal;
  }
  return -1;
}

CUresult check_grant(const CUmemAccessDesc& rights, const Allocation& allocation) {
  const auto ordinal = static_cast<std::size_t>(rights.location.id);
  if (rights.location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_ERROR_INVALID_VALUE;
  if (ordinal >= state().contexts.size()) return CUDA_ERROR_INVALID_DEVICE;
  const int physical = state().contexts[ordinal].physical;
  if (physical == allocation.physical) return CUDA_SUCCESS;
  if (!are_peers(physical, allocation.physical)) return CUDA_ERROR_INVALID_DEVICE;
  return lacks("peer-grants") ? CUDA_ERROR_TOO_MANY_PEERS : CUDA_SUCCESS;
}

}  // namespace

CUdeviceptr reserve(std::size_t bytes) {
  void* base =
      ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return 0;
  state().reserved[reinterpret_cast<CUdeviceptr>(base)] = bytes;
  return reinterpret_cast<CUdeviceptr>(base);
}

CUresult unreserve(CUdeviceptr base, std::size_t bytes) {
  const auto found = state().reserved.find(base);
  const auto inside = state().mapped.lower_bound(base);
  if (found == state().reserved.end() || found->second != bytes ||
      (inside != state().mapped.end() && inside->first < base + bytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  state().reserved.erase(found);
  ::munmap(reinterpret_cast<void*>(base), bytes);
  return CUDA_SUCCESS;
}

Allocation::Allocation(int fd, std::size_t bytes, int physical, bool for_rdma)
    : shadow(static_cast<char*>(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0))),
      bytes(bytes),
      physical(physical),
      for_rdma(for_rdma) {
  ::madvise(shadow, bytes, MADV_DONTFORK);
}

Allocation::~Allocation() { ::munmap(shadow, bytes); }

std::map<CUdeviceptr, Mapped>::iterator find_mapped(CUdeviceptr address) {
  auto& mapped = state().mapped;
  auto found = mapped.upper_bound(address);
  if (found == mapped.begin()) return mapped.end();
  --found;
  return address < found->first + found->second.bytes ? found : mapped.end();
}

bool is_inside(const std::map<CUdeviceptr, std::size_t>& ranges, CUdeviceptr address) {
  const auto after = ranges.upper_bound(address);
  return after != ranges.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

}  // namespace standin

using namespace standin;

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *bytes = page_bytes;
  return enter(Needs::driver, [](Lock&) { return CUDA_SUCCESS; });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return enter(Needs::context, [&](Lock&) {
    *total = total_bytes();
    *free = total_bytes() - used_bytes(current_context()->physical);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  return enter(Needs::driver, [&](Lock&) {
    if (bytes == 0 || bytes % page_bytes != 0) return CUDA_ERROR_INVALID_VALUE;
    const bool for_rdma = properties->allocFlags.gpuDirectRDMACapable != 0;
    if (for_rdma && (lacks("rdma") || lacks("capable-memory"))) return CUDA_ERROR_INVALID_DEVICE;
    Handle handle =
        allocate(bytes, state().contexts.at(properties->location.id).physical, for_rdma);
    return handle.allocation ? make_handle(out, std::move(handle)) : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle value) {
  return enter(Needs::nothing, [&](Lock&) {
    if (handle_of(value)->fd >= 0) ::close(handle_of(value)->fd);
    delete handle_of(value);
    --state().counts["handles"];
    return CUDA_SUCCESS;
  });
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle value,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  return enter(Needs::driver, [&](Lock&) {
    const int fd = ::dup(handle_of(value)->fd);
    *static_cast<int*>(out) = fd;
    has_exported = true;
    return fd >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* out, void* shared,
                                        CUmemAllocationHandleType /*type*/) {
  return enter(Needs::driver, [&](Lock&) {
    const auto fd = static_cast<int>(reinterpret_cast<std::intptr_t>(shared));
    std::error_code ignored;
    const std::string path =
        std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
    const std::string_view prefix = "/memfd:standin-gpu";
    if (!path.starts_with(prefix)) return CUDA_ERROR_INVALID_VALUE;
    const int physical = path[prefix.size()] - '0';
    if (ordinal_of(physical) < 0) return CUDA_ERROR_INVALID_DEVICE;
    const auto bytes = static_cast<std::size_t>(::lseek(fd, 0, SEEK_END));
    constexpr bool for_rdma = false;  // The real driver does not report it of an import.
    if (lacks("import") || (lacks("sharing") && !has_exported)) {
      Handle other = allocate(bytes, physical, for_rdma);
      std::memset(other.allocation->shadow, 0, std::min<std::size_t>(bytes, 64 << 10));
      return make_handle(out, std::move(other));
    }
    return make_handle(out, {std::make_shared<Allocation>(fd, bytes, physical, for_rdma)});
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* base, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  return enter(Needs::driver, [&](Lock&) {
    if (bytes == 0 || bytes % page_bytes != 0) return CUDA_ERROR_INVALID_VALUE;
    *base = reserve(bytes);
    return *base != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemAddressFree(CUdeviceptr base, size_t bytes) {
  return enter(Needs::nothing, [&](Lock&) { return unreserve(base, bytes); });
}

CUresult cuMemMap(CUdeviceptr base, size_t bytes, size_t offset, CUmemGenericAllocationHandle value,
                  unsigned long long /*flags*/) {
  return enter(Needs::driver, [&](Lock&) {
    const std::shared_ptr<Allocation>& allocation = handle_of(value)->allocation;
    if (offset != 0 || bytes != allocation->bytes || !is_inside(state().reserved, base) ||
        find_mapped(base) != state().mapped.end()) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    state().mapped[base] = {allocation, bytes};
    ++state().counts["maps"];
    return CUDA_SUCCESS;
  });
}

// Like the real one, it does not wait for queued work.
CUresult cuMemUnmap(CUdeviceptr base, size_t bytes) {
  return enter(Needs::nothing, [&](Lock&) {
    const auto found = state().mapped.find(base);
    if (found == state().mapped.end() || found->second.bytes != bytes)
      return CUDA_ERROR_INVALID_VALUE;
    state().mapped.erase(found);
    ++state().counts["unmaps"];
    return CUDA_SUCCESS;
  });
}

// Stricter than NVIDIA's, for ROCm's sake: it takes only a whole reservation that is all mapped.
CUresult cuMemSetAccess(CUdeviceptr base, size_t bytes, const CUmemAccessDesc* rights,
                        size_t count) {
  return enter(Needs::driver, [&](Lock&) {
    const auto reservation = state().reserved.find(base);
    if (reservation == state().reserved.end() || reservation->second != bytes)
      return CUDA_ERROR_INVALID_VALUE;
    ++state().counts["grants"];
    std::vector<Mapped*> parts;
    for (CUdeviceptr at = base; at < base + bytes; at += parts.back()->bytes) {
      const auto found = state().mapped.find(at);
      if (found == state().mapped.end()) return CUDA_ERROR_INVALID_VALUE;
      parts.push_back(&found->second);
      for (size_t i = 0; i < count; ++i) {
        if (const CUresult result = check_grant(rights[i], *found->second.allocation))
          return result;
      }
    }
    for (Mapped* part : parts) {
      for (size_t i = 0; i < count; ++i) part->access.at(rights[i].location.id) = rights[i].flags;
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAlloc(CUdeviceptr* base, size_t bytes) {
  return enter(Needs::context, [&](Lock&) {
    const Handle handle = allocate(bytes, current_context()->physical, !lacks("rdma"));
    if (!handle.allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    *base = reserve(bytes);
    Mapped& mapping = state().mapped[*base] = {handle.allocation,
                                               bytes,
                                               {},
                                               handle.fd,
                                               static_cast<std::uint64_t>(++state().counts["ids"])};
    mapping.access.at(current_context()->ordinal) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr base) {
  return enter(Needs::nothing, [&](Lock& lock) {
    wait_for_context(lock, current_context());
    const auto node = state().mapped.extract(base);
    if (node) ::close(node.mapped().plain_fd);
    return node.empty() ? CUDA_ERROR_INVALID_VALUE : unreserve(base, node.mapped().bytes);
  });
}

CUresult cuMemHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return enter(Needs::context, [&](Lock&) {
    const auto base = reinterpret_cast<CUdeviceptr>(pointer);
    if ((flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0) {
      if (lacks("read-only-pins")) return CUDA_ERROR_NOT_SUPPORTED;
      ++state().counts["read-only pins"];
    }
    if (is_inside(state().pinned, base)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    state().pinned[base] = bytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return enter(Needs::nothing, [&](Lock& lock) {
    wait_for_context(lock, current_context());
    return state().pinned.erase(reinterpret_cast<CUdeviceptr>(pointer)) != 0
               ? CUDA_SUCCESS
               : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned /*flags*/) {
  return enter(Needs::context, [&](Lock&) {
    *address = reinterpret_cast<CUdeviceptr>(pointer);
    return is_inside(state().pinned, *address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* wanted, void** answers,
                                CUdeviceptr address) {
  return enter(Needs::driver, [&](Lock&) {
    const auto found = find_mapped(address);
    const bool on_device = found != state().mapped.end();
    for (unsigned i = 0; i < count; ++i) {
      int& answer = *static_cast<int*>(answers[i]);
      if (wanted[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        answer = on_device                            ? CU_MEMORYTYPE_DEVICE
                 : is_inside(state().pinned, address) ? CU_MEMORYTYPE_HOST
                                                      : 0;
      } else if (wanted[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        answer = on_device ? ordinal_of(found->second.allocation->physical) : -2;
      } else if (wanted[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID) {
        *static_cast<std::uint64_t*>(answers[i]) = on_device ? found->second.id : 0;
      } else if (wanted[i] == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE) {
        answer = on_device && found->second.allocation->for_rdma ? 1 : 0;
      } else if (wanted[i] != CU_POINTER_ATTRIBUTE_IS_MANAGED &&
                 wanted[i] != CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) {
        return CUDA_ERROR_NOT_SUPPORTED;
      }
    }
    return CUDA_SUCCESS;
  });
}
