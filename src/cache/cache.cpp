// The public handles.

#include "cache/core.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm {
namespace {

using detail::CacheCore;

void check_cache_keys(Cache::Keys keys) {
  if (keys.size() > protocol::max_cache_blocks) {
    fail<InvalidArgument>("{} keys are more than the limit of {} in a call", keys.size(),
                          protocol::max_cache_blocks);
  }
  for (const std::string_view& key : keys) {
    if (!key.empty() && key.size() <= protocol::max_cache_key_bytes) continue;
    fail<InvalidArgument>("key {} has {} bytes, and a key must have 1 to {}; pass a hash of it",
                          &key - keys.data(), key.size(), protocol::max_cache_key_bytes);
  }
}

}  // namespace

CacheCore::CacheCore(const Store& store, std::string_view name, const CacheOptions& options)
    : name_(name),
      block_bytes_(options.block_bytes),
      session_(std::make_shared<cache::Session>(store, name_, options)),
      device_(session_->device().device()) {}

CacheCore::~CacheCore() { take_session(); }

std::shared_ptr<cache::Session> CacheCore::take_session() {
  std::unique_lock lock(mutex_);
  std::shared_ptr<cache::Session> session = std::exchange(session_, nullptr);
  lock.unlock();
  if (session) session->stop();
  return session;
}

std::shared_ptr<cache::Session> CacheCore::session() {
  if (inherited()) {
    fail<Closed>("cache {} was opened by the parent process; open it again in the forked child",
                 quote(name_));
  }
  std::unique_lock lock(mutex_);
  std::shared_ptr<cache::Session> session = session_;
  lock.unlock();
  if (session && session->index().header().removed.load() == 0) return session;
  if (session) is_removed_ = true;
  take_session();
  fail<Closed>("cache {} {}", quote(name_), is_removed_ ? "was removed" : "is closed");
}

CacheTransfer CacheCore::start(cache::Direction direction, StreamRef stream, Cache::Keys keys,
                               std::span<const TensorView> tensors, Cache::Indices indices,
                               std::shared_ptr<void> owner) {
  const std::shared_ptr<cache::Session> open = session();
  check_cache_keys(keys);
  if (keys.size() != indices.size()) {
    fail<InvalidArgument>("there are {} keys and {} indices; give one index for each key",
                          keys.size(), indices.size());
  }
  const cache::Rows rows(direction, tensors, indices, block_bytes_);
  return CacheTransfer(open->start({direction, stream, keys, rows, std::move(owner)}));
}

void CacheCore::close() {
  if (inherited()) return;
  if (const std::shared_ptr<cache::Session> session = take_session()) session->close();
}

std::size_t CacheTransfer::count() const noexcept { return state_->held.blocks.size(); }

bool CacheTransfer::ready() const { return state_->is_done(); }

void CacheTransfer::wait(Seconds timeout) const {
  if (os::poll_until(os::Deadline(timeout), [this] { return ready(); })) return;
  fail<Timeout>("the copy has not run after {} s, as its stream is busy; wait longer",
                timeout.count());
}

// A forked child lacks the thread and the memory, and leaves it all alone.
Cache::Cache(const Store& store, std::string_view name, const CacheOptions& options)
    : core_(new CacheCore(store, name, options), [](CacheCore* last) {
        if (!last->inherited()) delete last;
      }) {}

std::size_t Cache::match(Keys keys) const {
  const std::shared_ptr<cache::Session> session = core_->session();
  check_cache_keys(keys);
  return session->match(keys);
}

CacheTransfer Cache::put(StreamRef stream, Keys keys, std::span<const TensorView> tensors,
                         Indices indices) const {
  return core_->start(cache::Direction::put, stream, keys, tensors, indices);
}

CacheTransfer Cache::get(StreamRef stream, Keys keys, std::span<const TensorView> tensors,
                         Indices indices) const {
  return core_->start(cache::Direction::get, stream, keys, tensors, indices);
}

CacheStats Cache::stats() const {
  const std::shared_ptr<cache::Session> session = core_->session();
  const protocol::CacheIndex& index = session->index();
  return {index.count_ready(), index.blocks().size(), index.header().hits.load(),
          index.header().misses.load(), index.header().evictions.load()};
}

void Cache::clear() const { core_->session()->clear(); }

void Cache::close() const { core_->close(); }

Device Cache::device() const noexcept { return core_->device(); }

}  // namespace tensorshm
