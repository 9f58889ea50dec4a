#pragma once

#include "daemon/memory/account.hpp"
#include "daemon/server/lease_watcher.hpp"

namespace tensorshm::daemon {

/// A copy that a client is making, after which there is more to evict.
struct CopyRecord {
  std::int64_t due = 0;                ///< In ticks of os::Clock. Later, nobody counts on it.
  std::string wakes{};                 ///< The entry that it brings back, if any.
  std::vector<std::string> victims{};  ///< They are left to it.
  std::string kept{};                  ///< The entry that must stay in the store for it, if any.
  static auto fields(auto& self) { return std::tie(self.due, self.wakes, self.victims, self.kept); }
};

/// Its descriptor is the witness.
struct ReservationRecord {
  static constexpr const char* prefix = "reservation/";
  static constexpr bool is_added = true;
  Id id{};
  std::vector<RegionRecord> regions{};
  std::uint64_t overhead_bytes = 0;
  std::optional<CopyRecord> copy{};
  static auto fields(auto& self) { return std::tie(self.id, self.regions, self.overhead_bytes); }
  static auto added_fields(auto& self) { return std::tie(self.copy); }
  static bool is_sound(std::size_t fd_count) { return fd_count == 1; }
};

/// Counts memory that only clients hold: drafts, groups' buffers, and rings that the daemon has let
/// go of. Each counts until its witness, a file, has no lease, and so ends with its holders.
///
/// Changes go into the replicated state, for the caller to commit.
class Reservations {
 public:
  struct Kept {
    ReservationRecord record;
    MemoryAccount::Charge charge;
    LeaseWatcher::Ticket ticket = 0;
  };

  Reservations(ReplicatedState& state, MemoryAccount& account, LeaseWatcher& leases);
  Reservations(const Reservations&) = delete;
  Reservations& operator=(const Reservations&) = delete;

  /// Does nothing if it has that id already.
  void add(const Id& id, const Footprint& footprint, const os::SharedFd& witness,
           std::optional<CopyRecord> copy = {});
  /// For memory that something else is charged for by now. Does nothing if there is none.
  void end(const Id& id);
  const std::map<Id, Kept>& all() const { return kept_; }

 private:
  void keep(const ReservationRecord& saved, const os::SharedFd& witness);

  ReplicatedState& state_;
  MemoryAccount& account_;
  LeaseWatcher& leases_;
  std::map<Id, Kept> kept_;
};

}  // namespace tensorshm::daemon
