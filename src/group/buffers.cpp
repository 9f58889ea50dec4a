#include "group/buffers.hpp"

#include "backend/devices.hpp"
#include "backend/stream_for.hpp"
#include "core/text.hpp"
#include "os/process.hpp"

namespace tensorshm::group {
namespace {

class BufferUser final : public StreamUser {
 public:
  BufferUser(const std::shared_ptr<Buffers>& all, const TensorSpec& spec)
      : StreamUser({all, &all->usage}),
        shape(spec.shape),
        strides(stored_strides(spec.shape, spec.strides)) {}

  bool writable() const noexcept override { return true; }

  Dims shape;
  Dims strides;
};

}  // namespace

StreamRef own_stream(Backend& backend) { return stream_for<Buffers>(backend); }

std::shared_ptr<Buffers> Buffers::make(Backend& backend, Membership& membership,
                                       std::uint64_t bytes) {
  auto buffers = released_after_work(std::unique_ptr<Buffers>(new Buffers(backend)));
  if (backend.device().is_gpu()) buffers->usage.gpus = {&backend};
  const Placement placement = backend.placement();
  bytes = round_up(std::max<std::uint64_t>(bytes, 1), placement.granularity_bytes);
  Region& region = buffers->own_.region;
  region = {os::random_id(), placement.kind, placement.device_uuid, bytes, bytes};
  buffers->mappings_.resize(membership.size());
  auto& own = buffers->mappings_[membership.rank()];
  buffers->reserve(membership, {region},
                   [&] { own = Mapping::create(backend, region, buffers->segments_); });
  Mapping::seal(own, buffers->segments_, true);
  return buffers;
}

void Buffers::offer(Membership& membership, const std::string& description) {
  own_.process = Identity::current().id();
  own_.description = description;
  membership.offer(own_, std::exchange(segments_, {}));
}

void Buffers::collect(Membership& membership) {
  std::vector<Region> regions{own_.region};
  for (int rank = 0; rank < membership.size(); ++rank) {
    if (rank == membership.rank()) continue;
    const auto [theirs, segments] = membership.collect(rank);
    const Region& region = theirs.region;
    if (theirs.description != own_.description) {
      fail<Conflict>("in group {}, rank {} asked for a symmetric {}, and rank {} for {}",
                     quote(membership.name()), membership.rank(), own_.description, rank,
                     printable(theirs.description));
    }
    check_reach(region, rank);
    has_neighbour_ |=
        theirs.process == own_.process && region.device_uuid == own_.region.device_uuid;
    // Not the process's shared mapping, which is for the GPU that has the memory.
    mappings_[rank] = Mapping::reserve(backend_, region);
    mappings_[rank]->fill(segments, Access::write);
    regions.push_back(region);
  }
  reserve(membership, std::move(regions), [] {});
}

void Buffers::reserve(Membership& membership, std::vector<Region> regions,
                      const std::function<void()>& allocate) {
  reservation_ = membership.reserve(std::move(regions), allocate);
  if (backend_.device().is_gpu()) reservation_.keep_from_children();
}

void Buffers::check_reach(const Region& region, int rank) const {
  if (region.device_uuid == own_.region.device_uuid) return;
  Backend& peer = in_context([&] { return fmt::format("cannot map the memory of rank {}", rank); },
                             [&]() -> Backend& { return backend_for(region); });
  if (backend_.memory().can_reach(peer.device())) return;
  fail<Unsupported>(
      "{} has no peer access to {}, where rank {} is; use torch.distributed for these",
      to_string(backend_.device()), to_string(peer.device()), rank);
}

void Buffers::zero(int rank, std::uint64_t first_byte) const {
  backend_.kernels().zero(own_stream(backend_), mappings_[rank]->range().subspan(first_byte));
}

Tensor Buffers::tensor(const std::shared_ptr<Buffers>& all, int rank, const TensorSpec& spec) {
  const auto user = std::make_shared<BufferUser>(all, spec);
  return detail::TensorOwner::make_tensor(user, all->of(rank), user->shape, user->strides,
                                          spec.dtype, all->backend_.device());
}

}  // namespace tensorshm::group
