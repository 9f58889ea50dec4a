#pragma once

#include <atomic>
#include <memory>

#include "channel/member.hpp"
#include "memory/mapping.hpp"
#include "memory/usage.hpp"

namespace tensorshm::channel {

/// A ring and its region, as one member has them mapped. It is unmapped after queued GPU work.
class MappedRing {
 public:
  struct Parts {
    std::shared_ptr<Member> member;
    /// Let go of last of all, when no flag of this ring can be set any more.
    std::shared_ptr<void> stay;
    protocol::RingInfo info;
    std::shared_ptr<Mapping> data;
    bool has_private_writes = false;
  };

  static std::shared_ptr<MappedRing> make(Parts parts, const os::Fd& ring);
  MappedRing(const MappedRing&) = delete;
  MappedRing& operator=(const MappedRing&) = delete;
  ~MappedRing();

  Member& member() const { return *parts_.member; }
  const protocol::RingInfo& info() const { return parts_.info; }
  const protocol::Ring& ring() const { return ring_; }
  const Mapping& data() const { return *parts_.data; }
  Backend& backend() const { return parts_.data->backend(); }
  bool has_private_writes() const { return parts_.has_private_writes; }
  os::Doorbell& space_bell() const {
    return protocol::space_bell(member().control(), member().tail(), ring_, info().sender);
  }

  /// Gives `hint` the address of a message's first bytes, if they are in host memory.
  void prefetch(std::uint64_t data_at, void (*hint)(const void*)) const {
    const Range range = data().range();
    if (info().region.kind == DeviceKind::cpu && data_at < range.size()) hint(&range[data_at]);
  }

  /// Lets the streams of `gpu` set this member's flags. It may run the interrupt check.
  void attach(Backend& gpu) {
    if (!is_attached(gpu)) attach_another(gpu);
  }
  /// Whether attach() would do nothing.
  bool is_attached(const Backend& gpu) const {
    return last_attached_.load(std::memory_order_acquire) == &gpu;
  }
  /// Throws DeviceError if a GPU that sets the flags has faulted, and so never will.
  void check_gpus();

  Usage usage;

 private:
  MappedRing(Parts parts, const os::Fd& ring);
  void attach_another(Backend& gpu);
  Range flag_pages() const;

  os::MappedFile lease_for_children_;  // A forked child gets a receiver's host memory.
  Parts parts_;
  os::SharedMemory memory_;
  protocol::Ring ring_;
  Backend* first_attached_ = nullptr;
  std::atomic<Backend*> last_attached_{nullptr};
};

}  // namespace tensorshm::channel
