#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "os/fd.hpp"

namespace tensorshm::os {

/// Anonymous shared memory of a fixed size, which reads as zeros.
Fd make_memfd(const char* label, std::uint64_t bytes);

/// Anonymous shared memory that holds `content` and can never change.
Fd make_sealed_memfd(const char* label, std::string_view content);

bool is_sealed(const Fd& fd);

/// Seals it, unless a process has it mapped for writing or a driver has a page of it pinned. The
/// kernel waits about 150 ms for such a pin to end.
bool try_to_seal(const Fd& memfd) noexcept;

/// What a memfd was made with; empty for any other file.
std::string memfd_label(const Fd& fd);

/// Whether this process's user owns the file, whatever user namespaces are in between.
bool is_this_users(const Fd& fd);

/// A file's time of change, which the kernel keeps for as long as the file. Unless it is this
/// user's, setting it makes it the present.
std::chrono::system_clock::time_point time_of(const Fd& fd) noexcept;
void set_time(const Fd& fd, std::chrono::system_clock::time_point time) noexcept;

/// A read-only mapping of a whole sealed memfd. Like a descriptor, it keeps the open file and its
/// lease alive, but it does not count against the limit on descriptors.
class MappedFile {
 public:
  MappedFile() = default;
  explicit MappedFile(const Fd& fd);
  MappedFile(MappedFile&& other) noexcept { swap(other); }
  MappedFile& operator=(MappedFile other) noexcept {
    swap(other);
    return *this;
  }
  ~MappedFile();

  std::string_view content() const { return content_; }
  void keep_from_children();

 private:
  void swap(MappedFile& other) noexcept;

  std::string_view content_;
  bool kept_from_children_ = false;
  ForkStamp stamp_;
};

/// A writable, shared mapping of the start of a memfd. A forked child does not get it.
class SharedMemory {
 public:
  /// Throws FormatError if the file is smaller, or could shrink.
  SharedMemory(const Fd& fd, std::uint64_t bytes);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }
  template <class T>
  T& as() const {
    return *reinterpret_cast<T*>(bytes_.data());
  }

 private:
  std::span<std::byte> bytes_;
  ForkStamp stamp_;
};

}  // namespace tensorshm::os
