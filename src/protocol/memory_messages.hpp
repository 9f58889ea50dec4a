#pragma once

#include "protocol/messages.hpp"

// The daemon's account of memory.

namespace tensorshm::protocol {

inline constexpr std::string_view account_feature = "the account of memory";

/// Counts the regions for as long as the file that it carries has a lease, or until a version with
/// this id is published. Fails if they would pass a limit.
struct Reserve {
  static constexpr Type type = Type::reserve;
  static constexpr bool extensible = true;
  static std::string_view feature() { return account_feature; }
  struct Reply : Nothing {
    static constexpr bool extensible = true;
  };
  Id id{};
  std::vector<Region> regions;
  static auto fields(auto& self) { return std::tie(self.id, self.regions); }
};

struct DeviceUsage {
  static constexpr bool extensible = true;
  DeviceKind kind = DeviceKind::cpu;
  Id device_uuid{};
  std::uint64_t used_bytes = 0;
  std::optional<std::uint64_t> limit_bytes{};
  static auto fields(auto& self) {
    return std::tie(self.kind, self.device_uuid, self.used_bytes, self.limit_bytes);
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
