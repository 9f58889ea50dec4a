#include "daemon/caches/cache.hpp"

#include <thread>

#include "core/text.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"

namespace tensorshm::daemon {
namespace {

using protocol::CacheActivity;

/// A pipe that hangs up once the GPU work of the witness's process can no longer run.
os::Fd watch_gpu_work(const os::SharedFd& witness) {
  // The driver does not promise to stop the work before it lets go of the pin.
  static constexpr std::chrono::milliseconds margin{100};
  const auto pipe = std::make_shared<os::LivenessPipe>();
  os::Fd watched = std::exchange(pipe->watched, {});
  os::start_thread("tensorshm-dead", [pipe, witness] {
    for (bool is_over = false; !is_over && !pipe->is_unwatched();) {
      is_over = os::try_to_seal(*witness);
      std::this_thread::sleep_for(margin);
    }
  }).detach();
  return watched;
}

std::string describe_shape(const protocol::CacheShape& shape) {
  return fmt::format("{} blocks of {} bytes ({}) on {}", shape.blocks, shape.block_bytes,
                     format_bytes(shape.blocks * shape.block_bytes),
                     name_of({shape.kind, shape.device_uuid}));
}

}  // namespace

Cache::Cache(Context& context, std::string name, const Saved& saved, os::SharedFd index,
             const std::function<void()>& /*on_change*/)
    : context_(context),
      name_(std::move(name)),
      saved_(saved),
      index_fd_(std::move(index)),
      index_memory_(*index_fd_, protocol::CacheIndex::size_bytes(saved.blocks)),
      index_(index_memory_.bytes(), saved.blocks),
      roster_(context.events, context.state, saved.id,
              [this](std::uint8_t number) { recover_if_ended(number); }) {
  context.state.for_each<ArenaRecord>(
      [this](const auto& /*name*/, const ArenaRecord& arena, const auto& fds) {
        arena_ = convert<Region>(arena.region);
        segments_ = fds;
        charge_ = context_.account.charge(footprint());
      },
      scope_of(saved.id));
}

void Cache::set_arena(const Region& arena, std::vector<os::Fd> segments) {
  arena_ = arena;
  context_.account.check_room(footprint());
  charge_ = context_.account.charge(footprint());
  for (os::Fd& segment : segments) segments_.push_back(os::share(std::move(segment)));
  context_.state.put(name_, saved_, {index_fd_});
  context_.state.put(scope_of(saved_.id), ArenaRecord{convert<RegionRecord>(arena)}, segments_);
  context_.state.commit();
}

void Cache::check_shape(protocol::CacheShape wanted) const {
  if (wanted.blocks == 0) wanted.blocks = saved_.blocks;
  const protocol::CacheShape own{saved_.block_bytes, saved_.blocks, arena_.kind,
                                 arena_.device_uuid};
  if (wanted == own) return;
  fail<Conflict>(
      "cache {} has {}, not {}; give every caller the same block size, capacity and device, or "
      "remove it first",
      quote(name_), describe_shape(own), describe_shape(wanted));
}

std::uint8_t Cache::free_number() {
  for (std::uint32_t number = 0; number < protocol::max_cache_members; ++number) {
    if (roster_.contains(number)) recover_if_ended(number);
    if (!roster_.contains(number)) return number;
  }
  fail<InvalidArgument>("cache {} is open {} times, which is the limit", quote(name_),
                        protocol::max_cache_members);
}

protocol::JoinCache::Reply Cache::join(const protocol::JoinCache& request, os::Fd liveness_pipe,
                                       os::Fd witness, const protocol::HolderRecord& process,
                                       std::vector<os::SharedFd>& fds) {
  check_shape(request.shape);
  fds.push_back(os::share(os::reopen(*index_fd_)));
  os::make_lease(*fds.back(), 0);
  fds.insert(fds.end(), segments_.begin(), segments_.end());
  if (const auto* member = roster_.joined_by(request.member))
    return {arena_, saved_.blocks, member->number};
  const std::uint8_t number = free_number();
  roster_.admit({number, request.member, convert<ProcessRecord>(process)}, std::move(liveness_pipe),
                {os::share(std::move(witness))});
  context_.state.commit();
  return {arena_, saved_.blocks, number};
}

// A server may die anywhere in here, and the next does it all again.
void Cache::recover_if_ended(std::uint8_t number) {
  const auto& member = roster_.at(number);
  if (!member.has_ended()) return;
  const os::SharedFd witness = member.other_fds.front();
  const CacheActivity activity = index_.header().activity[number].load();
  if (activity != CacheActivity::none) index_.drop_pins(number);
  if (activity == CacheActivity::on_gpu && !os::is_sealed(*witness)) {
    os::Fd gpu_work = watch_gpu_work(witness);
    roster_.erase(number);
    roster_.admit({number}, std::move(gpu_work), {witness});
  } else {
    if (activity != CacheActivity::none) index_.free_unfinished(number);
    roster_.erase(number);
  }
  context_.state.commit();
}

void Cache::dissolve() {
  if (!has_arena()) return;
  roster_.clear();
  context_.state.erase<Saved>(name_);
  context_.state.erase<ArenaRecord>(scope_of(saved_.id));
  if (os::is_leased(*index_fd_)) context_.reservations.add(saved_.id, footprint(), index_fd_);
  context_.state.commit();
  context_.closer.close({{}, std::move(segments_), arena_.bytes});
}

protocol::CacheReport Cache::report() const {
  const protocol::CacheHeader& header = index_.header();
  protocol::CacheReport report{name_,
                               arena_,
                               saved_.block_bytes,
                               saved_.blocks,
                               index_.count_ready(),
                               header.hits.load(),
                               header.misses.load(),
                               header.evictions.load()};
  for (const auto& member : roster_.members()) {
    if (member.process) report.members.push_back(convert<protocol::HolderRecord>(*member.process));
  }
  return report;
}

}  // namespace tensorshm::daemon
