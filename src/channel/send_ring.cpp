#include "channel/send_ring.hpp"

#include "backend/devices.hpp"
#include "core/text.hpp"
#include "os/process.hpp"

namespace tensorshm::channel {
namespace {

std::shared_ptr<MappedRing> map_for_sender(const std::shared_ptr<Member>& member, BlankRing& blank,
                                           std::uint64_t first_sequence) {
  blank.info.sender = member->member_id();
  blank.info.first_sequence = first_sequence;
  return MappedRing::make({member, nullptr, blank.info, std::move(blank.data)}, blank.fds[0]);
}

}  // namespace

BlankRing::BlankRing(const SenderOptions& options, Backend* device, const Reserve& reserve)
    : device(device) {
  Backend& home = device != nullptr ? *device : backend_for(Device::cpu());
  const Placement placement = home.placement();
  const bool broadcast = options.mode == ChannelMode::broadcast;
  if (!broadcast && !options.transient) check_outlives_creator(home, "a queue's messages");
  // A page that a receiver has made private must not hide a neighbouring message from it.
  const std::uint64_t alignment_bytes =
      broadcast && !home.device().is_gpu() ? placement.granularity_bytes : tensor_alignment_bytes;
  const std::uint64_t bytes =
      options.capacity_bytes + options.depth * std::max(alignment_bytes, padding_allowance_bytes);
  info = {.id = os::random_id(),
          .broadcast = broadcast,
          .depth = options.depth,
          .capacity_bytes = options.capacity_bytes,
          .alignment_bytes = alignment_bytes,
          .region = placement.region(os::random_id(), device != nullptr ? bytes : 0)};
  fds.push_back(os::make_memfd("tensorshm-ring", protocol::Ring::size_bytes(options.depth)));
  const auto allocate = [&] { data = Mapping::create(home, info.region, fds); };
  if (info.region.bytes == 0) {
    allocate();
    return;
  }
  const auto context = [&] {
    return "cannot make a sender with a capacity of " + format_bytes(options.capacity_bytes);
  };
  reservation = in_context(context, [&] { return reserve(info.region, allocate); });
  reservation.keep_from_children();
}

SendRing::SendRing(const std::shared_ptr<Member>& member, BlankRing blank,
                   std::uint64_t first_sequence, Seconds timeout)
    : device(blank.device),
      mapped(map_for_sender(member, blank, first_sequence)),
      writer(member->control(), member->tail(), mapped->ring(), mapped->info()) {
  try {
    member->add_ring(mapped->info(), os::numbers(blank.fds), timeout);
  } catch (...) {
    retire();  // After a time-out or an interrupt, the daemon may get the ring all the same.
    throw;
  }
}

void SendRing::retire() {
  writer.retire();
  mapped->member().poke();
}

}  // namespace tensorshm::channel
