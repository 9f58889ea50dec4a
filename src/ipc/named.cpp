// FastDeploy's named handles: a POSIX shared-memory object with an unused count and a raw handle.

#include <fcntl.h>
#include <unistd.h>

#include <climits>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "os/atomic_file.hpp"
#include "os/system_error.hpp"
#include "os/wait.hpp"
#include "tensorshm/ipc.hpp"

namespace tensorshm::ipc {
namespace {

struct NamedRecord {
  std::uint64_t count = 0;
  RawHandle raw{};
};
static_assert(sizeof(NamedRecord) == 72);

/// Where shm_open keeps the object. Going by the path allows an atomic rename.
std::string path_of(std::string_view shm_name) {
  std::string_view bare = shm_name;
  while (bare.starts_with('/')) bare.remove_prefix(1);
  if (bare.empty() || bare == "." || bare == ".." || bare.size() > NAME_MAX ||
      bare.find_first_of(std::string_view("/\0", 2)) != std::string_view::npos) {
    fail<InvalidArgument>("{} is not a shared-memory name: those have 1 to 255 bytes, and no '/'",
                          quote(shm_name));
  }
  return fmt::format("/dev/shm/{}", bare);
}

/// Nothing if the object is missing, or its writer has not finished.
std::optional<RawHandle> try_to_read(const std::string& path, bool& exists) {
  const os::Fd file(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  exists = static_cast<bool>(file);
  if (const int error = errno; !file && error != ENOENT)
    os::throw_errno("open " + quote(path), error);
  const std::uint64_t bytes = file ? file.size_bytes() : 0;
  if (bytes == 0) return std::nullopt;
  if (bytes != sizeof(NamedRecord)) {
    fail<FormatError>("{} has {} bytes, and a named handle has 72; it is something else",
                      quote(path), bytes);
  }
  NamedRecord record;
  file.read_at(0, std::as_writable_bytes(std::span(&record, 1)));
  return record.raw == RawHandle{} ? std::nullopt : std::optional(record.raw);
}

}  // namespace

void write_named(std::string_view shm_name, const TensorView& view) {
  const std::string path = path_of(shm_name);
  const Handle handle = export_handle(view);
  if (handle.offset != 0) {
    fail<InvalidArgument>(
        "cannot write {}: the tensor starts {} bytes into its allocation, and a named handle has "
        "no offset; give it an allocation of its own, or publish it with copy=False",
        quote(shm_name), handle.offset);
  }
  in_context([&] { return "cannot write " + quote(path); },
             [&] {
               const NamedRecord record{.raw = handle.raw};
               os::AtomicFile file(path, 0600);
               file.fd().write_at(0, std::as_bytes(std::span(&record, 1)));
               file.commit();
             });
}

Handle read_named(std::string_view shm_name, Seconds timeout) {
  const std::string path = path_of(shm_name);
  std::optional<RawHandle> raw;
  bool exists = false;
  if (os::poll_until(os::Deadline(timeout),
                     [&] { return (raw = try_to_read(path, exists)).has_value(); })) {
    return {*raw};
  }
  throw_error(timeout > Seconds::zero() ? ErrorCode::timeout : ErrorCode::not_found,
              fmt::format("there is no named handle {}{}; wait for its writer", quote(shm_name),
                          exists ? " yet: the object is there, but empty" : ""));
}

bool remove_named(std::string_view shm_name) {
  const std::string path = path_of(shm_name);
  if (::unlink(path.c_str()) == 0) return true;
  if (const int error = errno; error != ENOENT) os::throw_errno("remove " + quote(path), error);
  return false;
}

}  // namespace tensorshm::ipc
