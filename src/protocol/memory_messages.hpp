#pragma once

#include "protocol/messages.hpp"

// The daemon's account of memory.

namespace tensorshm::protocol {

inline constexpr std::string_view account_feature = "the account of memory";
inline constexpr std::string_view tiers_feature = "spares and eviction";

struct FreeMemory {
  static constexpr bool extensible = true;
  DeviceKind kind = DeviceKind::cpu;
  Id device_uuid{};
  std::uint64_t bytes = 0;
  static auto fields(auto& self) { return std::tie(self.kind, self.device_uuid, self.bytes); }
};

/// Counts the regions for as long as the file that it carries has a lease, or until a version with
/// this id is published. It evicts if it must, and fails, evicting nothing, if that is not enough.
///
/// It is sent again, with the same id, until the answer is `granted` or `open`. Each time, it takes
/// the place of what that id has reserved.
struct Reserve {
  static constexpr Type type = Type::reserve;
  static constexpr bool extensible = true;
  enum class Purpose : std::uint8_t {
    lasting,
    evictable,  ///< It will be, in a moment, so others can wait for it.
    spare,      ///< The same, for a victim of another request, whose turn it is already.
    wake,       ///< To open `name` where it belongs. The daemon knows the regions.
    framework,  ///< The room is only made, and not kept.
  };
  enum class Step : std::uint8_t {
    granted,  ///< To wake an entry, the reply carries its copy on the host, as for a Get.
    again,    ///< After a pause, and with `free`.
    copy,     ///< The reply carries a victim. Publish a spare of it, and ask again.
    open,     ///< There is nothing to wake. The reply is that to a Get.
  };
  struct Reply {
    static constexpr bool extensible = true;
    Step step = Step::granted;
    std::vector<Region> regions{};  ///< Those that waking takes.
    std::string name{};             ///< Of what it carries.
    Current found{};
    static auto fields(auto& self) {
      return std::tie(self.step, self.regions, self.name, self.found);
    }
  };
  std::string_view feature() const {
    return purpose >= Purpose::wake ? tiers_feature : account_feature;
  }
  Id id{};
  std::vector<Region> regions{};
  Purpose purpose = Purpose::lasting;
  std::string name{};                ///< An entry that must stay in the store.
  std::uint64_t overhead_bytes = 0;  ///< Room is made for them too, and not kept.
  /// How long it waits for others to let go. Unset is for ever.
  std::optional<std::uint64_t> timeout_milliseconds{0};
  /// What the devices themselves have. Nothing is evicted for a request that does not tell.
  std::optional<std::vector<FreeMemory>> free{};
  static auto fields(auto& self) {
    return std::tie(self.id, self.regions, self.purpose, self.name, self.overhead_bytes,
                    self.timeout_milliseconds, self.free);
  }
};

struct DeviceUsage {
  static constexpr bool extensible = true;
  DeviceKind kind = DeviceKind::cpu;
  Id device_uuid{};
  std::uint64_t used_bytes = 0;
  std::optional<std::uint64_t> limit_bytes{};
  std::uint64_t evictable_bytes = 0;
  std::uint64_t evictions = 0;
  std::uint64_t dropped_spares = 0;
  static auto fields(auto& self) {
    return std::tie(self.kind, self.device_uuid, self.used_bytes, self.limit_bytes,
                    self.evictable_bytes, self.evictions, self.dropped_spares);
  }
};

/// The daemon first lets go of whatever nobody holds any more.
struct Usage {
  static constexpr Type type = Type::usage;
  static constexpr bool extensible = true;
  static std::string_view feature() { return account_feature; }
  struct Reply {
    static constexpr bool extensible = true;
    /// The host, and each GPU that has memory of the store's or a limit of its own.
    std::vector<DeviceUsage> devices;
    std::optional<std::uint64_t> limit_of_each_gpu{};
    static auto fields(auto& self) { return std::tie(self.devices, self.limit_of_each_gpu); }
  };
  /// Whether the reply waits until that is freed.
  bool waits_for_freeing = false;
  static auto fields(auto& self) { return std::tie(self.waits_for_freeing); }
};

}  // namespace tensorshm::protocol
