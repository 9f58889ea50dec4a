#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/failover/record.hpp"

namespace tensorshm::daemon {

/// All that a new server needs to take the place of this one: records under keys, each with its
/// descriptors. Each part of the server writes its own, and reads them back when it starts.
///
/// A key is the prefix of the record's type, and then a name.
class ReplicatedState {
 public:
  using Records = std::map<std::string, Record>;
  /// No record means that the key is erased.
  using Changes = std::map<std::string, std::optional<Record>>;

  enum class Wait : std::uint8_t {
    /// The standby has let go of what was erased, and was alive after the changes were made.
    for_standby,
    /// They are on their way, and arrive even if this process dies next.
    no,
  };

  /// Gets each commit, once records() shows it, and the records that it displaced.
  using Mirror = std::function<void(const Changes&, const std::vector<Record>& displaced, Wait)>;

  explicit ReplicatedState(Records records = {}) : records_(std::move(records)) {}
  void set_mirror(Mirror mirror) { mirror_ = std::move(mirror); }

  template <class T>
  void put(const std::string& name, const T& value, std::vector<os::SharedFd> fds = {}) {
    pending_[T::prefix + name] = Record{encode_record(value), std::move(fds)};
  }
  template <class T>
  void erase(const std::string& name) {
    pending_[T::prefix + name] = std::nullopt;
  }
  void erase_all();

  /// Makes the changes since the last commit survive this process, all of them or none.
  void commit(Wait wait = Wait::for_standby);

  /// As of the last commit.
  const Records& records() const { return records_; }

  /// With the changes since then.
  template <class T>
  std::optional<T> find(const std::string& name) const {
    const Record* record = find_record(T::prefix + name);
    return record != nullptr ? std::optional(decode_record<T>(*record)) : std::nullopt;
  }

  /// Calls `visit(name, a T, its descriptors)` for the names that start with `scope`, in order.
  template <class T, class Visit>
  void for_each(const Visit& visit, const std::string& scope = {}) const {
    const std::string_view prefix = T::prefix;
    const std::string start = T::prefix + scope;
    for (auto at = records_.lower_bound(start);
         at != records_.end() && at->first.starts_with(start); ++at) {
      visit(at->first.substr(prefix.size()), decode_record<T>(at->second), at->second.fds);
    }
  }

  /// Returns the records that the changes displace.
  static std::vector<Record> apply(const Changes& changes, Records& records);

 private:
  const Record* find_record(const std::string& key) const;

  Records records_;
  Changes pending_;
  Mirror mirror_;
};

}  // namespace tensorshm::daemon
