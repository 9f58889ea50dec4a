#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <set>
#include <string>

#include "daemon/failover/replicated_state.hpp"

namespace tensorshm::daemon {

/// The highest version that each name has had, in bounded memory, so that versions only grow.
///
/// Entries and the latest removals have a record each, as in the first release. Older removals go
/// by their hashes into buckets. A full bucket forgets its oldest name, and from then on gives any
/// name that it lacks the highest version that it has forgotten.
class LastVersions {
 public:
  /// At least so many of the last names to be removed are remembered exactly.
  static constexpr std::size_t exact_names = 100'000;

  /// `is_entry` tells whether a name stands for one now.
  LastVersions(ReplicatedState& state, std::function<bool(const std::string&)> is_entry)
      : state_(state), is_entry_(std::move(is_entry)) {}
  /// Call it once `is_entry` knows the entries that the replicated state has.
  void restore();

  std::uint64_t of(const std::string& name) const;
  void note_version(const std::string& name, std::uint64_t version);
  void note_removal(const std::string& name);

 private:
  void move_to_bucket(const std::string& name);

  ReplicatedState& state_;
  std::function<bool(const std::string&)> is_entry_;
  std::deque<std::string> removed_;  // Each once, oldest first. It may be an entry again by now.
  std::set<std::string_view> is_removed_;
};

}  // namespace tensorshm::daemon
