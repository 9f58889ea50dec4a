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

  Evictor(Context& context, Tiers& tiers, const VersionTable& versions)
      : context_(context), tiers_(tiers), versions_(versions) {}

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
    std::set<std::string> victims;
    std::set<std::string> waking;
    std::map<DeviceKey, std::int64_t> bytes;
  };

  Decision wake(Asking& asking);
  Decision find_room(Asking& asking);
  Decision grant(Asking& asking, Tiers::Aftermath after = {});
  Decision ask_for_copy(Asking& asking, const EvictionPlan& plan, const Resident& victim);
  void wait_or_refuse(Asking& asking, const Demands& demands, std::span<const Resident> residents);
  [[noreturn]] void refuse(const Asking& asking, const Demands& demands,
                           std::span<const Resident> residents, std::string_view remark = {});

  Demands demands_of(const Asking& asking) const;
  /// With no time, the overdue ones count too.
  Copies copies(std::optional<Turns::Time> now) const;
  /// What nobody holds, waits for or is copying.
  MayTake unclaimed(Turns::Time now) const;
  bool holds_any(std::uint64_t process, const DeviceKey& device) const;

  Context& context_;
  Tiers& tiers_;
  const VersionTable& versions_;
  Turns turns_;
};

}  // namespace tensorshm::daemon
