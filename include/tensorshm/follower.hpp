#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "tensorshm/store.hpp"

namespace tensorshm {

struct FollowOptions {
  /// How long to wait for the first version.
  Seconds timeout{0};
  /// For code that may write by accident, as Access::copy_on_write.
  bool copy_on_write = false;
};

struct EditOptions {
  /// Whether it starts as a copy of the followed version, and not zeroed.
  bool copy = true;
  /// As PutOptions::evictable.
  bool evictable = false;
  /// With one, edit() may only queue the copy there, so write on that stream or after it.
  std::optional<StreamRef> stream{};
};

namespace detail {
class FollowerState;
}

/// A name's tensors, read-only, at addresses that stay the same from version to version. So its
/// tensors, and graphs that were captured on them, read whichever version is mapped.
///
/// Thread-safe, but nothing may use the tensors during a call that changes what is mapped, or while
/// it sleeps. References from name() and TensorMap::metadata() last only until such a call.
/// Copies share the addresses. In a forked child, those calls throw Closed.
class TENSORSHM_API Follower : public TensorMap {
 public:
  /// Maps the current version. Throws as Store::get does, and Unsupported for one from
  /// Store::share.
  Follower(const Store& store, std::string_view name, const FollowOptions& options = {});

  /// Maps the current version unless that is mapped already, after all work that is queued on its
  /// GPUs. Waits up to `timeout` for there to be one, and says whether it mapped anything. It
  /// brings an evicted entry back, as Store::get does.
  ///
  /// Throws Conflict, naming the first difference, for a version with other keys, dtypes, shapes,
  /// strides, ties or devices; what was mapped then stays. While it sleeps, a missing name is
  /// NotFound or Timeout, so a call that returns always leaves the tensors usable.
  bool refresh(Seconds timeout = Seconds::zero()) const;

  /// Follows `name` from now on, and maps it as refresh() does. If that throws, nothing changes.
  void switch_to(std::string_view name, Seconds timeout = Seconds::zero()) const;

  /// Puts new memory under the tensors, which may be written to and which nobody else sees. Until
  /// commit() or discard(), the other calls that change what is mapped throw Conflict.
  ///
  /// While it sleeps, the copy is made from wherever the version is now, so a GPU needs no room for
  /// both. That throws Conflict if the name has another version by then.
  void edit(std::string_view name, const EditOptions& options = {}) const;
  /// Waits for queued work, publishes that memory under edit()'s name, and follows it. If this
  /// throws, it has done what discard() does.
  void commit(const Metadata& metadata) const;
  /// Puts back what was mapped before edit(), if there is an edit.
  void discard() const;

  /// Waits for queued work, lets go of the memory, and keeps the addresses.
  void sleep() const;
  bool asleep() const;

  const std::string& name() const noexcept;
  /// These are of the version that was mapped last.
  std::uint64_t version() const;
  Metadata metadata() const;
  /// Whether the name has since been replaced, moved or removed. Asks the daemon.
  bool stale() const;

 private:
  friend class detail::FollowerState;
  detail::FollowerState& state() const noexcept;
};

}  // namespace tensorshm
