#include "cache/member.hpp"

#include <unistd.h>

#include <cstring>

#include "backend/devices.hpp"
#include "core/hash.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "memory/pipeline.hpp"
#include "os/host_memory.hpp"
#include "os/process.hpp"
#include "tiers/room.hpp"

namespace tensorshm::cache {
namespace {

protocol::CacheShape shape_of(const CacheOptions& options) {
  const auto [block_bytes, capacity_bytes, device] = options;
  if (block_bytes == 0 || block_bytes > protocol::max_cache_block_bytes) {
    fail<InvalidArgument>("a block must have from 1 byte to {}, not {} bytes",
                          format_bytes(protocol::max_cache_block_bytes), block_bytes);
  }
  const std::uint64_t blocks = capacity_bytes.value_or(0) / block_bytes;
  if (capacity_bytes && blocks == 0) {
    fail<InvalidArgument>(
        "a capacity of {} bytes is below one block of {} bytes; the capacity counts bytes",
        *capacity_bytes, block_bytes);
  }
  if (blocks > protocol::max_cache_blocks) {
    fail<InvalidArgument>("{} blocks are more than the limit of {} in a cache; use larger blocks",
                          blocks, protocol::max_cache_blocks);
  }
  Backend& home = backend_for(device);
  check_outlives_creator(home, "a cache", "keep it on the host");
  return {block_bytes, static_cast<std::uint32_t>(blocks), device.kind,
          home.placement().device_uuid};
}

Region region_on(Backend& device, std::uint64_t bytes) {
  return device.placement().region(os::random_id(), bytes);
}

Region index_region(const protocol::CacheShape& shape) {
  return region_on(backend_for(Device::cpu()), protocol::CacheIndex::size_bytes(shape.blocks));
}

// The creator makes all of the host's pages, so that no later put can run out of memory.
void allocate(Region region, std::vector<os::Fd>& fds) {
  const std::size_t first = fds.size();
  const std::shared_ptr<Mapping> mapping = Mapping::create(backend_for(region), region, fds);
  if (!mapping->has_host_memory()) return;
  make_huge_pages(mapping->range());
  for (const os::Fd& segment : std::span(fds).subspan(first)) os::allocate_pages(segment);
}

/// So that callers who come together do not each allocate an arena. A stopped one is passed by.
std::optional<Claim> take_turn(const Store& store, const std::string& name, std::uint64_t bytes) {
  constexpr double slow_bytes_per_second = 1e9;
  try {
    return store.claim(fmt::format("tensorshm/cache/{:x}", stable_hash(name)),
                       Seconds(2 + static_cast<double>(bytes) / slow_bytes_per_second));
  } catch (const Timeout&) {
    return std::nullopt;
  }
}

std::shared_ptr<Mapping> map_region(const Region& region, std::span<const os::Fd> segments) {
  std::shared_ptr<Mapping> mapping = Mapping::reserve(backend_for(region), region);
  mapping->fill_without_children(segments, Access::write);
  return mapping;
}

}  // namespace

CacheMemory::CacheMemory(const protocol::CacheShape& shape, const Region& arena,
                         std::span<const os::Fd> fds, const os::Fd& witness)
    : index_memory_(map_region(index_region(shape), fds.first(1))),
      arena_(map_region(arena, fds.subspan(1))),
      witness_(witness, witness.size_bytes()),
      index_(index_memory_->range(), shape.blocks) {
  make_huge_pages(index_memory_->range());  // Here it maps them whole, which spares the TLB.
}

CacheMemory::~CacheMemory() {
  for (const auto& [start, it] : attached_) it.first->flags().detach(it.second);
}

void CacheMemory::attach(Backend& gpu, Range pages) {
  if (attached_.contains(pages.data())) return;
  gpu.flags().attach(pages);
  attached_[pages.data()] = {&gpu, pages};
}

std::byte* CacheMemory::arena_for(Backend& gpu) {
  const std::lock_guard lock(mutex_);
  if (const auto known = arena_on_.find(&gpu); known != arena_on_.end()) return known->second;
  const Device home = device().device();
  if (home.is_gpu() && &gpu != &device() &&
      (home.kind != gpu.device().kind || !gpu.memory().can_reach(home))) {
    fail<Unsupported>("{} has no peer access to {}, where the cache is; keep the cache on the host",
                      to_string(gpu.device()), to_string(home));
  }
  usage.gpus.push_back(&gpu);
  attach(gpu, witness_.bytes());
  attach(gpu, std::as_writable_bytes(std::span(index_.header().flags)));
  if (home.is_gpu()) return arena_on_[&gpu] = arena();
  make_huge_pages(arena_->range());  // The driver would fault them in on one thread.
  attach(gpu, arena_->range());
  return arena_on_[&gpu] = static_cast<std::byte*>(gpu.flags().on_device(arena()));
}

Member::Member(const Store& store, const std::string& name, const CacheOptions& options) {
  check_name(name);
  detail::Client& client = *detail::Client::of(store);
  protocol::JoinCache request{.name = name, .member = os::random_id(), .shape = shape_of(options)};
  const os::Fd witness = os::make_memfd("tensorshm-witness", ::getpagesize());
  const auto join = [&](std::span<const os::Fd> offered) {
    std::vector<int> fds = os::numbers(offered);
    fds.insert(fds.end(), {witness.get(), liveness_pipe.watched.get()});
    return client.call(request, fds);
  };
  const auto make = [&] {
    const Region index = index_region(request.shape);
    const Region arena =
        region_on(backend_for(options.device), request.shape.blocks * options.block_bytes);
    RoomRequest room(client,
                     {.id = os::random_id(), .regions = {arena}, .overhead_bytes = index.bytes});
    std::vector<os::Fd> made;
    room.ask();
    room.allocate([&] {
      made.clear();
      allocate(index, made);
      allocate(arena, made);
    });
    request.arena = arena;
    return join(made);
  };

  Response<protocol::JoinCache> joined = join({});
  if (!joined.body.arena) {
    if (!options.capacity_bytes)
      fail<NotFound>("there is no cache {}; give a capacity to make it", quote(name));
    const std::optional<Claim> turn = take_turn(store, name, *options.capacity_bytes);
    joined = join({});
    const auto context = [&] {
      return fmt::format("cannot make cache {} of {}", quote(name),
                         format_bytes(*options.capacity_bytes));
    };
    if (!joined.body.arena) joined = in_context(context, make);
  }
  const std::optional<Region>& arena = joined.body.arena;
  if (!arena || joined.fds.size() != 1 + arena->segment_count())
    fail<FormatError>("the daemon's reply lacks the cache");
  liveness_pipe.watched = {};
  request.shape.blocks = joined.body.blocks;
  number = joined.body.member;
  std::memcpy(&seed, arena->id.data(), sizeof seed);
  memory = released_after_work(
      std::make_unique<CacheMemory>(request.shape, *arena, joined.fds, witness));
}

}  // namespace tensorshm::cache
