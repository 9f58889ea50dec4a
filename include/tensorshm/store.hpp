#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorshm/entry.hpp"

namespace tensorshm {

using Seconds = std::chrono::duration<double>;
inline constexpr Seconds forever = Seconds::max();

using NamedViews = std::vector<std::pair<std::string, TensorView>>;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;
using NamedSpecs = std::vector<std::pair<std::string, TensorSpec>>;

enum class Access : std::uint8_t {
  read,
  /// Only for entries that were published `writable`.
  write,
  /// For code that may write by accident: on the host, writes stay in this process. On a GPU it is
  /// the same as `read`.
  copy_on_write,
};

struct ConnectOptions {
  /// Empty means $TENSORSHM_DIR, else /tmp/tensorshm-<uid>.
  std::filesystem::path directory{};
  bool autostart = true;
};

struct PutOptions {
  /// Unset keeps each tensor where it is. With no tensor to go by, it is the current GPU if there
  /// is one, else the host.
  std::optional<Device> device{};
  Metadata metadata{};
  /// Lets readers ask for Access::write.
  bool writable = false;
  /// Removes the name when this process ends.
  bool transient = false;
  /// Publishes only over this version (0: only if the name is absent), else throws Conflict.
  std::optional<std::uint64_t> if_version{};
};

struct GetOptions {
  Seconds timeout{0};
  Access access = Access::read;
};

struct GetOrCreateOptions {
  std::optional<Device> device{};
  /// What the entry must carry. One that disagrees is a Conflict, or with `replace` is made anew.
  Metadata metadata{};
  bool replace = false;
  /// How long to wait for another caller that is making it.
  Seconds timeout = forever;
  Access access = Access::read;
  /// As in PutOptions, for the caller that makes it.
  bool transient = false;
};

struct RemoveOptions {
  std::optional<std::uint64_t> if_version{};
  /// How long to wait for the last holder to let go. On Timeout the name is gone all the same.
  Seconds wait{0};
};

struct Holder {
  std::int32_t pid = 0;
  std::string command;
};

struct EntryInfo {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t nbytes = 0;
  std::uint64_t tensor_count = 0;
  /// "cpu", "cuda:0", or "cuda:GPU-<uuid>" for a GPU that this process cannot see.
  std::vector<std::string> devices;
  Metadata metadata;
  std::vector<Holder> holders;
};

namespace detail {
class Client;
}

/// The names in one directory. Copies share one set of connections. Thread-safe, and usable in a
/// forked child. It reconnects by itself, and every failure is an Error.
class TENSORSHM_API Store {
 public:
  static Store connect(const ConnectOptions& options = {});

  /// Copies `tensors` after the work queued on `stream`, publishes them atomically, and returns the
  /// version. The sources are free to change once it returns. Identical views are stored once.
  std::uint64_t put(StreamRef stream, std::string_view name, const NamedViews& tensors,
                    const PutOptions& options = {}) const;

  /// Publishes the tensors' own memory, with their own strides, once the work queued on `stream` is
  /// done. It takes memory of a Pool, and tensors or slices of an entry that still has its name.
  /// With `transient`, it also takes plain `cudaMalloc` memory. Anything else throws Unsupported.
  ///
  /// The tensors are kept alive while any process holds the version, which sees every later write.
  std::uint64_t share(StreamRef stream, std::string_view name, const NamedTensors& tensors,
                      const PutOptions& options = {}) const;

  Draft create(std::string_view name, const NamedSpecs& specs,
               const PutOptions& options = {}) const;

  /// Maps the current version, whose bytes are ready on every stream. Throws NotFound, or Timeout
  /// after a wait.
  Entry get(std::string_view name, const GetOptions& options = {}) const;

  /// Of all callers that find `name` missing, one runs `make` while the others wait; if it throws
  /// or dies, another takes over. `make` must publish `name` with the options that it is given.
  Entry get_or_create(std::string_view name, const std::function<void(const PutOptions&)>& make,
                      const GetOrCreateOptions& options = {}) const;

  /// Copies the current version to `device`, where it keeps its number and metadata. Holders keep
  /// the old copy. Throws OutOfMemory, naming who holds the device's entries, and then nothing has
  /// changed; and Conflict for a writable entry that is held.
  void move(std::string_view name, Device device) const;

  bool contains(std::string_view name) const;

  /// Sorted by name.
  std::vector<EntryInfo> list(std::string_view prefix = {}) const;

  /// Holders keep their tensors. Throws NotFound, Conflict or Timeout.
  void remove(std::string_view name, const RemoveOptions& options = {}) const;

  const std::filesystem::path& directory() const noexcept;

  /// Ends the connections. Waits in progress and later calls throw Closed; tensors stay valid.
  void close() const noexcept;

 private:
  friend class detail::Client;
  explicit Store(std::shared_ptr<detail::Client> client) : client_(std::move(client)) {}

  std::shared_ptr<detail::Client> client_;
};

}  // namespace tensorshm
