#include "tiers/registration.hpp"

#include "backend/devices.hpp"
#include "client/client.hpp"
#include "memory/mapping.hpp"
#include "memory/publications.hpp"
#include "memory/shared_table.hpp"
#include "memory/staging_buffer.hpp"
#include "memory/usage.hpp"
#include "os/huge_pages.hpp"
#include "os/lease.hpp"
#include "os/log.hpp"
#include "protocol/tier_messages.hpp"
#include "tiers/tail_stager.hpp"

namespace tensorshm {
namespace {

// Smaller pieces register more slowly, and larger ones hold up other threads' launches for longer.
constexpr std::uint64_t piece_bytes = 64 << 20;
// Less than this takes the staging buffers about a millisecond.
constexpr std::uint64_t least_bytes = 32 << 20;
// Less than this is over before a TailStager has made its slots.
constexpr std::uint64_t least_bytes_for_help = 256 << 20;

struct KeptRegistrations {
  std::atomic<std::size_t> count{0};
};

/// A read-only mapping of a host region, of which the first pieces are registered.
class Registration {
 public:
  Registration(const HostRegion& source, const os::Fd& weak_lease, Backend& gpu)
      : gpu_(gpu),
        weak_lease_(weak_lease),
        mapping_(Mapping::reserve(backend_for(Device::cpu()), source.region)) {
    const auto lock = os::block_fork();
    weak_lease_.keep_from_children();
    mapping_->fill_without_children(source.segments, Access::read);
  }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() {
    for (const Range piece : pieces_) gpu_.memory().unpin(piece);
  }

  std::uint64_t copy(Range target, bool is_kept) {
    const std::lock_guard lock(mutex_);
    // Registering small pages is slower than staging, and pays only from the second copy on.
    if (!is_kept && pieces_.empty() && os::make_huge_page(mapping_->range().data()) != 0) return 0;
    usage.gpus = {&gpu_};
    const StagingBuffer::Borrowed staging = StagingBuffer::borrow(gpu_);
    // A later copy registers what was staged while the link is busy with the rest.
    TailStager tail(gpu_, staging->stream(), mapping_->range().data(), target,
                    pieces_.empty() && target.size() >= least_bytes_for_help);
    std::uint64_t done = 0;
    bool is_refused = false;
    for (std::size_t i = 0;; ++i) {
      const std::uint64_t end = tail.claim_up_to(done + piece_bytes);
      if (end == done) break;
      is_refused = i == pieces_.size() && !add_piece(done);
      if (is_refused) break;
      gpu_.kernels().copy(staging->stream(), &target[done], pieces_[i].data(), end - done);
      done = end;
      tail.send();
      os::check_interrupt();
    }
    tail.finish();
    wait_for_stream(gpu_.device(), staging->stream());
    return is_refused ? done : target.size();
  }

  Usage usage;

 private:
  bool add_piece(std::uint64_t start) {
    const Range rest = mapping_->range().subspan(start);
    const Range piece = rest.first(std::min<std::uint64_t>(piece_bytes, rest.size()));
    try {
      gpu_.memory().pin(piece, Access::read);
    } catch (const Error& refusal) {
      os::log([&] { return fmt::format("stages a copy to the GPU: {}", refusal.what()); });
      return false;
    }
    pieces_.push_back(piece);
    return true;
  }

  Backend& gpu_;
  os::MappedFile weak_lease_;  // It outlives the mapping.
  std::shared_ptr<Mapping> mapping_;
  std::mutex mutex_;
  std::vector<Range> pieces_;
};

}  // namespace

std::uint64_t copy_registered(const HostRegion& source, Backend& gpu, Range target) {
  if (target.size() < least_bytes) return 0;
  const auto make = [&] {
    os::Fd weak_lease = os::take_lease(
        source.lease, protocol::lease_number_of(Identity::current().id()) + protocol::weak_leases);
    auto made = released_after_work(std::make_unique<Registration>(source, weak_lease, gpu));
    if (!source.is_kept) return made;
    auto& count = os::process_wide<KeptRegistrations>().count;
    ++count;
    const auto let_go = [&count, kept = made](void* /*nothing*/) mutable {
      kept.reset();
      --count;
    };
    keep_while_leased(std::move(weak_lease), {nullptr, let_go}, {}, 0);
    return made;
  };
  using Table = SharedTable<std::pair<Id, Backend*>, Registration>;
  return os::process_wide<Table>()
      .find_or_make({source.region.id, &gpu}, make)
      ->copy(target, source.is_kept);
}

void end_stale_registrations() {
  const auto& count = os::process_wide<KeptRegistrations>().count;
  const std::size_t before = count;
  if (before == 0) return;
  release_unheld_publications();
  if (count < before) finish_releases(os::Deadline(std::chrono::seconds(1)));
}

}  // namespace tensorshm
