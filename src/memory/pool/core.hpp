#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "backend/event.hpp"
#include "memory/mapping.hpp"
#include "memory/pool/blocks.hpp"
#include "tensorshm/pool.hpp"

namespace tensorshm::detail {

/// A piece of shareable memory that a pool carves.
struct SharedSegment {
  Region region;
  std::vector<os::Fd> fds;
  std::shared_ptr<Mapping> mapping;
};

struct PoolSegment {
  std::shared_ptr<const SharedSegment> memory;
  Block* first = nullptr;
};

/// The blocks that were freed on one stream, which it may take again at once. Other streams must
/// wait for `mark`. The stream itself is touched only while one of its blocks is in use, so it may
/// be destroyed at any other time.
struct Queue {
  Queue(Backend& backend, StreamRef stream, std::uint64_t id)
      : stream(stream), id(id), mark(backend) {}

  /// Whether `mark` comes after the work on all of the free blocks.
  bool marked() const { return unmarked_frees == covered_frees; }

  StreamRef stream;
  std::uint64_t id;
  Event mark;
  FreeList free;
  std::size_t blocks_in_use = 0;
  std::atomic<std::uint64_t> unmarked_frees{0};
  std::uint64_t covered_frees = 0;
};

enum class BlockUser {
  /// Recording a mark is most of what a free costs, and is left out until streams have been seen to
  /// need each other's blocks.
  buffer,
  tensor,
  /// A caching allocator, which hands out parts of the block and may hold its own lock.
  framework,
};

class PoolCore : public std::enable_shared_from_this<PoolCore> {
 public:
  static std::shared_ptr<PoolCore> make(Backend& backend, const PoolOptions& options);
  static PoolCore& of(const Pool& pool) { return *pool.core_; }
  struct Found {
    std::shared_ptr<PoolCore> pool;
    std::shared_ptr<const SharedSegment> segment;
  };
  /// The pool and the segment that hold `address`.
  static std::optional<Found> find(const void* address);

  PoolCore(Backend& backend, const PoolOptions& options)
      : backend_(backend), is_gpu_(backend.device().is_gpu()), options_(options) {}
  PoolCore(const PoolCore&) = delete;
  PoolCore& operator=(const PoolCore&) = delete;

  Backend& backend() const { return backend_; }

  // In core.cpp: blocks in use.
  Buffer allocate(StreamRef stream, std::uint64_t bytes, BlockUser user);
  void free(Block* block) noexcept;
  /// `keeps_stream` lives until the block that holds `address` is freed.
  TENSORSHM_API void record_stream(const void* address, StreamRef stream,
                                   std::shared_ptr<void> keeps_stream = {});
  /// Notes that a range is published; if `writable`, its block is never reused. False if a
  /// framework may reuse parts of that block anyway. Throws InvalidArgument unless one block holds
  /// the range.
  bool publish(const void* address, std::uint64_t bytes, bool writable);
  PoolStats stats();

  // In supply.cpp: where free blocks come from, and go.
  std::uint64_t trim();

 private:
  using Lock = std::unique_lock<std::mutex>;
  /// A freed block that other streams used too.
  struct Pending {
    Block* block;
    std::vector<Event> marks;
  };

  Lock enter();
  Queue& queue_for(StreamRef stream, std::uint64_t stream_id);
  Block* best_fit(const Queue& queue, std::uint64_t bytes) const;
  Block& block_at(const void* address);
  bool try_mark(StreamRef stream, std::uint64_t stream_id, Event& mark) noexcept;
  std::vector<Event> mark_every_use(const Queue& queue,
                                    const std::vector<OtherUse>& others) noexcept;

  Block* supply(Lock& lock, Queue& queue, std::uint64_t bytes, BlockUser user, bool capturing);
  Block* find_freed(Lock& lock, Queue& queue, std::uint64_t bytes, BlockUser user, bool capturing);
  Block* squeeze(Lock& lock, Queue& queue, std::uint64_t bytes, BlockUser user, bool capturing);
  template <class Work>
  void holding_blocks(Lock& lock, const Work& work);
  void collect_finished();
  void borrow_from_other_streams(Queue& queue);
  void settle(Lock& lock);
  bool try_to_grow(Lock& lock, std::uint64_t bytes, bool small);
  void grow(Lock& lock, std::uint64_t bytes, bool small);
  std::uint64_t release_unused(Lock& lock, bool only_with_retired);
  bool fits_limit(std::uint64_t more_bytes) const;

  Backend& backend_;
  const bool is_gpu_;
  const PoolOptions options_;
  const os::ForkStamp stamp_;
  std::atomic<bool> streams_share_{false};

  std::mutex mutex_;
  Blocks blocks_;
  std::map<const std::byte*, PoolSegment> segments_;
  std::map<std::uint64_t, Queue> queues_;  // By stream id: handles are used again, ids are not.
  std::vector<Pending> pending_;
  FreeList unordered_;  // Freed with work on several streams, and no marks.
  // Threads that have let go of the lock, and will come back with free blocks.
  int slow_steps_ = 0;
  std::condition_variable slow_step_done_;
  std::uint64_t growing_bytes_ = 0;
  PoolStats stats_;
};

}  // namespace tensorshm::detail
