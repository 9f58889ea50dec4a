#pragma once

#include "daemon/entries/tiers.hpp"
#include "daemon/entries/turns.hpp"

namespace tensorshm::daemon {

/// Decides each request for room: it is granted, is to wait, is to copy a victim first, or is
/// refused. Entries leave only in the step that finds all the room, so a refusal evicts nothing.
///
/// It talks to no client and reads no clock. Changes go into the replicated state, for the caller
/// to commit.
class Evictor {
 public:
  using Step = protocol::Reserve::Step;

  struct Decision {
    Step step = Step::again;
    std::vector<Region> regions{};
    /// The entry that the reply carries, if it exists.
    std::optional<std::string> carried{};
    Tiers::Aftermath after{};
  };

  Evictor(Context& context, const Catalog& catalog, Tiers& tiers, const VersionTable& versions)
      : context_(context), catalog_(catalog), tiers_(tiers), versions_(versions) {}

  /// Throws OutOfMemory, and says who holds the memory.
  Decision decide(const protocol::Reserve& request, const os::SharedFd& witness, const Id& process,
                  Turns::Time now);
  /// For a client that can neither copy nor wait: evicts what takes no copy, if that is enough.
  Tiers::Aftermath give_way(const Footprint& wanted, const std::string& kept_name, Turns::Time now);
  /// See protocol::Current::must_ask().
  bool must_ask(const std::string& name, Turns::Time now) const;

 private:
  struct Asking {
    const protocol::Reserve& request;
    const os::SharedFd& witness;
    Turns::Turn& turn;
    std::vector<Region> regions;
  };

  /// What the copies that are being made mean for another request.
  struct Copies {
    std::set<Id> requests;
    std::set<std::string> victims;
    std::set<std::string> waking;
    std::set<std::string> kept;
    std::map<DeviceKey, std::int64_t> bytes;
  };

  void keep_while_it_measures(const Asking& asking);
  Decision wake(Asking& asking);
  Decision find_room(Asking& asking);
  Decision grant(Asking& asking, Tiers::Aftermath after = {});
  Decision ask_for_copy(Asking& asking, const EvictionPlan& plan, const Resident& victim);
  Demands demands_of(const Asking& asking) const;
  /// A weak lease counts too.
  bool is_leased(const Resident& resident, WhichCopy which) const;
  bool holds_any(std::uint64_t process, const DeviceKey& device) const;

  // These are in shortage.cpp.
  /// Those that are not overdue, or with no time, every reservation. It leaves `own` regions out.
  Copies copies(std::optional<Turns::Time> now, std::span<const Region> own) const;
  /// What nobody holds or is copying, and no request up to that place in the queue waits for.
  MayTake unclaimed(const std::string& kept_name, Turns::Time now, std::uint64_t up_to_place) const;
  MayTake unclaimed(const Asking& asking) const;
  /// Whether there is room once all holders but the `stuck` processes have let go.
  bool fits_once_let_go(const Asking& asking, Demands demands, std::span<const Resident> residents,
                        const std::set<std::uint64_t>& stuck) const;
  void wait_or_refuse(Asking& asking, const Demands& demands, std::span<const Resident> residents);
  [[noreturn]] void refuse(const Asking& asking, const Demands& demands,
                           std::span<const Resident> residents, std::string_view remark = {});

  Context& context_;
  const Catalog& catalog_;
  Tiers& tiers_;
  const VersionTable& versions_;
  Turns turns_;
};

}  // namespace tensorshm::daemon
