#pragma once

#include <string>

#include "client/client.hpp"

namespace tensorshm {

/// A version as the daemon hands it out: leased, and not yet mapped.
class Fetched {
 public:
  /// From the reply to a Get or a Wait that found the name.
  Fetched(protocol::Current current, std::vector<os::Fd> fds);

  std::uint64_t version() const { return current_.version; }
  const protocol::Current& current() const { return current_; }
  const os::Fd& lease() const { return fds_[0]; }
  std::span<const os::Fd> descriptors() const { return fds_; }
  Manifest manifest() const;
  Metadata metadata() const;
  /// Those of each region. They stay where they are when this is moved.
  std::vector<std::span<const os::Fd>> segments(const ManifestSummary& summary) const;

 private:
  protocol::Current current_;
  std::vector<os::Fd> fds_;
};

/// The current version, unless the name is absent or is still `known`. `patience` is for the
/// daemon's answer.
std::optional<Fetched> fetch(detail::Client& client, std::string_view name, Seconds patience,
                             std::optional<Id> known = {});
[[noreturn]] void throw_no_entry(const detail::Client& client, std::string_view name);
/// Throws NotFound.
Fetched fetch_existing(detail::Client& client, std::string_view name, Seconds patience);
/// Throws NotFound, or Timeout after a wait.
Fetched fetch_or_wait(detail::Client& client, std::string_view name, Seconds timeout);
/// Waits for the name to stand for something else than `known`. Nothing on the time-out.
std::optional<Fetched> fetch_other(detail::Client& client, std::string_view name,
                                   std::optional<Id> known, Seconds timeout);

}  // namespace tensorshm
