#include "daemon/caches/caches.hpp"

#include "os/process.hpp"

namespace tensorshm::daemon {
namespace {

void check_offer(const protocol::CacheShape& shape, const Region& arena, std::size_t fd_count) {
  if (shape.blocks == 0 || shape.blocks > protocol::max_cache_blocks || shape.block_bytes == 0 ||
      shape.block_bytes > arena.bytes / shape.blocks || arena.bytes > max_memory_bytes ||
      arena.kind != shape.kind || arena.device_uuid != shape.device_uuid || arena.raw ||
      arena.segment_bytes == 0 || fd_count != 1 + arena.segment_count()) {
    fail<FormatError>("a cache's arena does not fit its blocks or its descriptors");
  }
}

}  // namespace

Caches::Caches(Context& context)
    : Registry(context,
               {protocol::NameKind::channel, "a", "cache", "caches", "open it with cache()"}) {
  context.router.on(*this, &Caches::join);
  context.router.on<protocol::NextCache>(
      [this](Call& call, const auto& next) { next_report(call, next); });
  context.router.offer(protocol::caches_feature);
  settle_all();  // The last server may have died in a removal.
}

void Caches::join(Call& call, const protocol::JoinCache& request) {
  context().names.check(request.name, *this);
  os::Fd liveness_pipe = call.take_last_fd();
  os::Fd witness = call.take_last_fd();
  if (!request.arena && !contains(request.name))
    return call.session.reply(protocol::JoinCache::Reply{});
  call.log("joins cache", request.name);
  const auto make = [&] {
    check_offer(request.shape, request.arena.value_or(Region{}), call.fds.size());
    os::Fd index = std::move(call.fds.front());
    call.fds.erase(call.fds.begin());
    return std::pair(Saved{os::random_id(), request.shape.block_bytes, request.shape.blocks},
                     std::move(index));
  };
  find_or_make(request.name, request.layout, make, [&](Cache& cache) {
    if (!cache.has_arena()) cache.set_arena(*request.arena, std::move(call.fds));
    std::vector<os::SharedFd> fds;
    const auto reply = cache.join(request, std::move(liveness_pipe), std::move(witness),
                                  call.session.peer().shown, fds);
    call.session.reply(reply, fds);
  });
}

void Caches::on_removal(const std::string& name) {
  if (Cache* cache = find(name)) cache->remove();
  settle(name);
}

}  // namespace tensorshm::daemon
