#include "channel/mapped_ring.hpp"

#include "channel/streams.hpp"

namespace tensorshm::channel {

MappedRing::MappedRing(Parts parts, const os::Fd& ring)
    : parts_(std::move(parts)),
      memory_(ring, protocol::Ring::size_bytes(parts_.info.depth)),
      ring_(memory_.bytes(), parts_.info.depth) {
  if (data().has_host_memory() && member().member_id() != info().sender)
    lease_for_children_ = os::MappedFile(ring);
}

std::shared_ptr<MappedRing> MappedRing::make(Parts parts, const os::Fd& ring) {
  auto mapped =
      released_after_work(std::unique_ptr<MappedRing>(new MappedRing(std::move(parts), ring)));
  // Now, so that no message has to wait for it.
  if (mapped->backend().device().is_gpu()) mapped->attach(mapped->backend());
  return mapped;
}

MappedRing::~MappedRing() {
  if (first_attached_ != nullptr && !usage.stamp.inherited()) {
    const auto exclusive = lock_out_driver_users();
    first_attached_->flags().detach(flag_pages());
  }
}

Range MappedRing::flag_pages() const {
  const protocol::MemberId self = member().member_id();
  return self == info().sender ? ring_.sender_pages() : ring_.receiver_pages(self);
}

void MappedRing::attach_another(Backend& gpu) {
  gpu.flag_waits();  // The first use of a GPU's flags waits, and a signal's handler may run there.
  const std::lock_guard lock(usage.mutex);
  if (first_attached_ == nullptr) {
    member().note_gpu_use();
    gpu.flags().attach(flag_pages());
    first_attached_ = &gpu;
  }
  if (std::ranges::count(usage.gpus, &gpu) == 0) usage.gpus.push_back(&gpu);
  last_attached_.store(&gpu, std::memory_order_release);
}

void MappedRing::check_gpus() {
  const std::lock_guard lock(usage.mutex);
  for (Backend* gpu : usage.gpus) check_health(*gpu);
}

}  // namespace tensorshm::channel
