#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorshm/claim.hpp"
#include "tensorshm/entry.hpp"
#include "tensorshm/options.hpp"

namespace tensorshm {

struct Holder {
  std::int32_t pid = 0;
  std::string command;
};

// The tag is in the name of Store::list, as the namespace in options.hpp is in others'.
struct [[gnu::abi_tag("v2")]] EntryInfo {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t nbytes = 0;
  std::uint64_t tensor_count = 0;
  /// "cpu", "cuda:0", or "cuda:GPU-<uuid>" for a GPU that this process cannot see.
  std::vector<std::string> devices;
  Metadata metadata;
  std::vector<Holder> holders;
  bool evictable = false;
  /// When it was last published, opened, refreshed or moved.
  std::chrono::system_clock::time_point last_used{};
  /// The devices that have a spare of it.
  std::vector<std::string> spares{};
  /// While it is evicted, the GPU that opening it brings it back to.
  std::optional<std::string> evicted_from{};
};

/// The store's memory on one device.
struct MemoryUsage {
  std::uint64_t used_bytes = 0;
  /// The part that is spares and evictable entries which nobody holds.
  std::uint64_t evictable_bytes = 0;
  std::optional<std::uint64_t> limit_bytes{};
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
  /// after a wait. It brings an evicted entry back first, or throws OutOfMemory.
  Entry get(std::string_view name, const GetOptions& options = {}) const;

  /// Of all callers that find `name` missing, one runs `make` while the others wait; if it throws
  /// or dies, another takes over. `make` must publish `name` with the options that it is given.
  Entry get_or_create(std::string_view name, const std::function<void(const PutOptions&)>& make,
                      const GetOrCreateOptions& options = {}) const;

  /// Waits until nobody else has a claim on `name`, which need not exist. Throws Timeout.
  [[nodiscard]] Claim claim(std::string_view name, Seconds timeout = forever) const;

  /// Copies the current version to `device`, where it keeps its number and metadata. Holders keep
  /// the old copy. Throws OutOfMemory, naming who holds the device's entries, and then nothing has
  /// changed; and Conflict for a writable entry that is held.
  void move(std::string_view name, Device device, const MoveOptions& options = {}) const;

  /// Evicts until `device` has `nbytes` free, both of its own memory and under the daemon's limit.
  /// If it cannot reach that, it evicts nothing and returns false.
  bool make_room(Device device, std::uint64_t nbytes) const;

  bool contains(std::string_view name) const;

  /// Sorted by name.
  std::vector<EntryInfo> list(std::string_view prefix = {}) const;

  /// Throws NotFound. It is no use of the entry, and brings nothing back.
  EntryInfo info(std::string_view name) const;

  /// For the host, each GPU that this process sees, and any other that the store has used. The keys
  /// are as in EntryInfo::devices.
  std::map<std::string, MemoryUsage> usage() const;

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
