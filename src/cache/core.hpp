#pragma once

#include "cache/session.hpp"

namespace tensorshm::detail {

/// What the copies of a Cache share: a session, until it is closed.
class TENSORSHM_API CacheCore {
 public:
  CacheCore(const Store& store, std::string_view name, const CacheOptions& options);
  CacheCore(const CacheCore&) = delete;
  CacheCore& operator=(const CacheCore&) = delete;
  ~CacheCore();

  static CacheCore& of(const Cache& cache) { return *cache.core_; }
  bool inherited() const { return stamp_.inherited(); }
  Device device() const { return device_; }

  /// Throws Closed.
  std::shared_ptr<cache::Session> session();
  /// `owner` is kept until the copy has run.
  CacheTransfer start(cache::Direction direction, StreamRef stream, Cache::Keys keys,
                      std::span<const TensorView> tensors, Cache::Indices indices,
                      std::shared_ptr<void> owner = {});
  void close();

 private:
  /// Null if it is closed already.
  std::shared_ptr<cache::Session> take_session();

  std::string name_;
  std::uint64_t block_bytes_;
  std::mutex mutex_;
  std::shared_ptr<cache::Session> session_;
  Device device_;
  std::atomic<bool> is_removed_{false};
  os::ForkStamp stamp_;
};

}  // namespace tensorshm::detail
