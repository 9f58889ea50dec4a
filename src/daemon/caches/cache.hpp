#pragma once

#include <functional>

#include "daemon/caches/records.hpp"
#include "daemon/members/roster.hpp"
#include "daemon/server/context.hpp"
#include "os/memfd.hpp"
#include "protocol/cache_messages.hpp"

namespace tensorshm::daemon {

/// The daemon's part in one block cache: it keeps the index and the arena, admits members, and
/// takes back what a member held when it ended.
class Cache {
 public:
  using Saved = CacheRecord;

  /// Its arena and its members are those that the replicated state has under `saved.id`.
  Cache(Context& context, std::string name, const Saved& saved, os::SharedFd index,
        const std::function<void()>& on_change);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache() = default;

  const Saved& saved() const { return saved_; }
  bool has_arena() const { return !segments_.empty(); }
  void set_arena(const Region& arena, std::vector<os::Fd> segments);

  /// Appends the descriptors of the reply to `fds`.
  protocol::JoinCache::Reply join(const protocol::JoinCache& request, os::Fd liveness_pipe,
                                  os::Fd witness, const protocol::HolderRecord& process,
                                  std::vector<os::SharedFd>& fds);

  /// False if it was removed, or never got its arena.
  bool settle() const { return has_arena() && index_.header().removed.load() == 0; }
  void remove() { index_.header().removed.store(1); }
  /// Takes it out of the replicated state. Its memory counts until the last member unmaps it.
  void dissolve();

  protocol::CacheReport report() const;

 private:
  Footprint footprint() const { return {{arena_}, index_fd_->size_bytes()}; }
  void check_shape(protocol::CacheShape wanted) const;
  std::uint8_t free_number();
  void recover_if_ended(std::uint8_t number);

  Context& context_;
  std::string name_;
  Saved saved_;
  os::SharedFd index_fd_;
  os::SharedMemory index_memory_;
  protocol::CacheIndex index_;
  Region arena_;
  std::vector<os::SharedFd> segments_;
  MemoryAccount::Charge charge_;
  Roster<CacheMemberRecord> roster_;
};

}  // namespace tensorshm::daemon
