#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "tensorshm/metadata.hpp"
#include "tensorshm/tensor.hpp"

namespace tensorshm {

namespace detail {
class Contents;
struct Origin;
class DraftState;
}  // namespace detail

/// Tensors under keys, in the order in which they were given. Copies share the memory. Thread-safe.
class TENSORSHM_API TensorMap {
 public:
  std::size_t size() const noexcept;
  /// The position of `key`, if it is there.
  std::optional<std::size_t> find(std::string_view key) const noexcept;
  /// These two throw InvalidArgument for a position past the end.
  std::string_view key(std::size_t position) const;
  Tensor tensor(std::size_t position) const;
  /// Throws NotFound.
  Tensor operator[](std::string_view key) const;

  const Metadata& metadata() const noexcept;
  /// The size of the tensors, with tied ones counted once.
  std::uint64_t nbytes() const noexcept;

 protected:
  explicit TensorMap(std::shared_ptr<detail::Contents> contents) : contents_(std::move(contents)) {}
  detail::Contents& contents() const noexcept { return *contents_; }

 private:
  std::shared_ptr<detail::Contents> contents_;
};

/// One version of a name, mapped into this process. Later versions do not disturb it.
class TENSORSHM_API Entry : public TensorMap {
 public:
  const std::string& name() const noexcept;
  std::uint64_t version() const noexcept;
  /// Whether the name has since been replaced, moved or removed. Asks the daemon.
  bool stale() const;

 private:
  friend struct detail::Origin;
  Entry(std::shared_ptr<detail::Contents> contents, std::shared_ptr<const detail::Origin> origin)
      : TensorMap(std::move(contents)), origin_(std::move(origin)) {}

  std::shared_ptr<const detail::Origin> origin_;
};

/// Zeroed tensors to write in place. Nobody sees them before commit, and a draft that is destroyed
/// uncommitted leaves no trace.
class TENSORSHM_API Draft : public TensorMap {
 public:
  /// Waits for all work on the draft's device and its peers, publishes, and returns the version.
  /// Unless the draft is `writable`, its tensors are read-only from here on. Throws Conflict if
  /// `if_version` does not hold, and Closed the second time.
  std::uint64_t commit();
  /// The same, but waits for `stream` alone.
  std::uint64_t commit(StreamRef stream);

 private:
  friend class detail::DraftState;
  Draft(std::shared_ptr<detail::Contents> contents, std::shared_ptr<detail::DraftState> state)
      : TensorMap(std::move(contents)), state_(std::move(state)) {}

  std::shared_ptr<detail::DraftState> state_;
};

}  // namespace tensorshm
