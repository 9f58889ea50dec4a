#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "memory/mapping.hpp"
#include "memory/usage.hpp"
#include "protocol/cache_messages.hpp"
#include "tensorshm/cache.hpp"

namespace tensorshm::cache {

/// A cache's memory as one member has it mapped. It goes after the queued work of its GPUs.
class CacheMemory {
 public:
  CacheMemory(const protocol::CacheShape& shape, const Region& arena, std::span<const os::Fd> fds,
              const os::Fd& witness);
  CacheMemory(const CacheMemory&) = delete;
  CacheMemory& operator=(const CacheMemory&) = delete;
  ~CacheMemory();

  const protocol::CacheIndex& index() const { return index_; }
  Backend& device() const { return arena_->backend(); }
  std::byte* arena() const { return arena_->range().data(); }

  /// The address at which `gpu` reaches the arena. The first call registers the flags, the witness
  /// and an arena on the host with the driver, which takes long. Thread-safe.
  std::byte* arena_for(Backend& gpu);

  Usage usage;

 private:
  void attach(Backend& gpu, Range pages);

  std::shared_ptr<Mapping> index_memory_;  // It is the lease too, and so outlives the arena.
  std::shared_ptr<Mapping> arena_;
  os::SharedMemory witness_;
  protocol::CacheIndex index_;
  std::mutex mutex_;
  std::map<std::byte*, std::pair<Backend*, Range>> attached_;
  std::map<Backend*, std::byte*> arena_on_;
};

/// A place in a cache. When it is destroyed, the daemon takes back whatever it still holds.
struct Member {
  /// Joins, and makes the cache if there is none.
  Member(const Store& store, const std::string& name, const CacheOptions& options);

  std::uint8_t number = 0;
  std::uint64_t seed = 0;
  std::shared_ptr<CacheMemory> memory;
  os::LivenessPipe liveness_pipe;
};

}  // namespace tensorshm::cache
