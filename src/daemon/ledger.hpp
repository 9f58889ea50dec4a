#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/codec.hpp"
#include "os/fd.hpp"

namespace tensorshm::daemon {

/// Records, replies in progress and watches share descriptors.
using SharedFd = std::shared_ptr<const os::Fd>;

inline SharedFd share(os::Fd fd) { return std::make_shared<os::Fd>(std::move(fd)); }

/// All that a new server needs to take the place of this one: records under keys, each with its
/// descriptors. Each part of the server writes its own, and reads them back when it starts.
///
/// A key's prefix says what the record is, and changing one means a new `handover_format`.
class Ledger {
 public:
  struct Record {
    std::string bytes;
    std::vector<SharedFd> fds;
  };
  using Records = std::map<std::string, Record>;
  /// No record means that the key is erased.
  using Changes = std::map<std::string, std::optional<Record>>;

  enum class Wait : std::uint8_t {
    /// The keeper has let go of what was erased, and was alive after the changes were made.
    for_keeper,
    /// They are on their way, and arrive even if this process dies next.
    no,
  };

  /// Gets each commit, once records() shows it, and the records that it displaced.
  using Mirror = std::function<void(const Changes&, const std::vector<Record>& displaced, Wait)>;

  explicit Ledger(Records records = {}) : records_(std::move(records)) {}
  void set_mirror(Mirror mirror) { mirror_ = std::move(mirror); }

  template <class T>
  void put(const std::string& key, const T& value, std::vector<SharedFd> fds = {}) {
    pending_[key] = Record{Encoder::of(value), std::move(fds)};
  }
  void erase(const std::string& key) { pending_[key] = std::nullopt; }
  void erase_all();

  /// Makes the changes since the last commit survive this process, all of them or none.
  void commit(Wait wait = Wait::for_keeper);

  /// As of the last commit.
  const Records& records() const { return records_; }

  /// Calls `visit(the rest of the key, a T, its descriptors)`, in the order of the keys.
  template <class T, class Visit>
  void for_each(const std::string& prefix, const Visit& visit) const {
    for (auto at = records_.lower_bound(prefix);
         at != records_.end() && at->first.starts_with(prefix); ++at) {
      Decoder in(at->second.bytes);
      const auto value = in.take<T>();
      in.expect_end();
      visit(at->first.substr(prefix.size()), value, at->second.fds);
    }
  }

  /// Returns the records that the changes displace.
  static std::vector<Record> apply(const Changes& changes, Records& records);

 private:
  Records records_;
  Changes pending_;
  Mirror mirror_;
};

}  // namespace tensorshm::daemon
