#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "daemon/memory/account.hpp"

// Chooses what gives way. It does no I/O, and changes nothing.

namespace tensorshm::daemon {

/// An entry that is evictable or has a spare.
struct Resident {
  std::string name;
  bool evictable = false;
  DeviceKey device;
  std::int64_t bytes = 0;  ///< On that device.
  bool has_spare = false;
  /// For one on a GPU: its spare's size, or what one would take.
  std::int64_t spare_bytes = 0;
  std::int64_t manifest_bytes = 0;  ///< Each copy has one, on the host.
};

enum class WhichCopy : std::uint8_t { current, spare };

/// Whether a copy can be had, as far as its holders and other requests go.
using MayTake = std::function<bool(const Resident&, WhichCopy)>;

struct EvictionPlan {
  std::vector<const Resident*> to_host;  ///< Those with no spare must get one first.
  std::vector<const Resident*> dropped_spares;
  std::vector<const Resident*> removed;
};

/// Nothing if the demands cannot be met. The least recently used resident comes first, and so goes
/// first, but on the host all spares go before any entry. No entry leaves a GPU unless the host can
/// take it.
std::optional<EvictionPlan> plan_eviction(Demands demands, std::span<const Resident> residents,
                                          const MayTake& may_take);

}  // namespace tensorshm::daemon
