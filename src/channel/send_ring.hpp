#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "channel/mapped_ring.hpp"
#include "channel/writer.hpp"
#include "tensorshm/channel.hpp"

namespace tensorshm::channel {

/// What a ring's region has beyond the capacity for each message, so that padding takes none of it.
inline constexpr std::uint64_t padding_allowance_bytes = 4096;

/// A ring that is allocated, and that nobody knows of yet.
struct BlankRing {
  /// As reserve_and_allocate().
  using Reserve = std::function<os::MappedFile(const Region&, const std::function<void()>&)>;

  /// With no device, it has no region, and carries only messages with no tensors.
  BlankRing(const SenderOptions& options, Backend* device, const Reserve& reserve);

  Backend* device;
  os::MappedFile reservation;  ///< It counts the region until the daemon has the ring.
  protocol::RingInfo info;
  std::vector<os::Fd> fds;  ///< The ring, and then the segments.
  std::shared_ptr<Mapping> data;
};

/// A sender's ring.
struct SendRing {
  /// Hands the ring to the daemon, which gets `timeout` to answer.
  SendRing(const std::shared_ptr<Member>& member, BlankRing blank, std::uint64_t first_sequence,
           Seconds timeout);

  /// No more is published here. Everything that was must be ready.
  void retire();

  Backend* device;
  std::shared_ptr<MappedRing> mapped;
  RingWriter writer;
};

}  // namespace tensorshm::channel
