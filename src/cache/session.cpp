#include "cache/session.hpp"

#include <algorithm>

#include "backend/devices.hpp"
#include "core/fail.hpp"
#include "os/exit.hpp"
#include "os/process.hpp"

namespace tensorshm {

bool detail::TransferState::is_done() const {
  if (is_released) return true;
  if (stamp.inherited()) fail<Closed>("the transfer is the parent process's; wait for it there");
  if (const std::shared_ptr<cache::Session> open = session.lock()) open->release_finished();
  if (!is_released && mark) mark->reached();
  return is_released;
}

namespace cache {
namespace {

using namespace std::chrono_literals;
using protocol::CacheActivity;

std::uint64_t check_stream(Backend& gpu, StreamRef stream) {
  if (!gpu.streams().owns(stream)) {
    fail<InvalidArgument>("the stream is not one of {}, which does the copy",
                          to_string(gpu.device()));
  }
  const StreamFacts facts = gpu.streams().inspect(stream);
  if (facts.capturing) {
    fail<InvalidArgument>(
        "the stream is capturing a graph, and a cache's calls cannot be captured; end the capture "
        "first");
  }
  return facts.id;
}

bool has_failed(const detail::TransferState& transfer) {
  try {
    if (transfer.mark) transfer.mark->reached();
    return false;
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

Session::Session(const Store& store, const std::string& name, const CacheOptions& options)
    : member_(store, name, options), blocks_(index(), member_.seed, member_.number) {}

// What is still pending is left to the daemon, as after a crash.
Session::~Session() {
  release_finished();
  if (pending_.empty()) index().header().activity[member_.number].store(CacheActivity::none);
}

void Session::note_activity(CacheActivity activity) const {
  os::SharedWord<CacheActivity>& noted = index().header().activity[member_.number];
  if (noted.load() < activity) noted.store(activity);
}

std::shared_ptr<detail::TransferState> Session::start(const Request& request) {
  Backend* gpu = request.rows.gpu();
  if (gpu == nullptr && device().device().is_gpu()) gpu = &device();
  const auto state = std::make_shared<State>();
  state->session = weak_from_this();
  Rows::Arena arena{device(), member_.memory->arena(), nullptr};
  State::Queue queue;
  if (gpu != nullptr) {
    queue.emplace(gpu, check_stream(*gpu, request.stream));
    arena.on_gpu = member_.memory->arena_for(*gpu);
    state->mark.emplace(*gpu);
  }
  // Queued work may be using pinned tensors, which the host's processor is about to touch.
  if (request.rows.has_host_rows() && !device().device().is_gpu() && request.stream != StreamRef{})
    wait_for_stream(Device::cpu(), request.stream);

  Taking taking = begin(request, queue, state);
  try {
    copy(request, arena, std::move(taking), state->held);
    if (gpu != nullptr) state->mark->record(request.stream);
    if (gpu != nullptr && request.owner) keep_until_done(*gpu, request.stream, request.owner);
    set_flag(request.stream, gpu, state->held.ticket);
  } catch (...) {
    abandon(request.stream, gpu, *state);
    throw;
  }
  const Lock lock(mutex_);
  state->queue = queue;
  if (gpu == nullptr) release_finished(lock);
  return state;
}

// The GPU copies one part while the next one's blocks are looked for.
void Session::copy(const Request& request, const Rows::Arena& arena, Taking taking, Held& held) {
  bool has_more = true;
  for (std::size_t most = 128; has_more; most = std::min<std::size_t>(2 * most, 2048)) {
    const std::size_t copied = held.blocks.size();
    Lock lock(mutex_);
    has_more = blocks_.take(taking, most, held);
    lock.unlock();
    request.rows.copy(request.stream, arena, std::span(held.blocks).subspan(copied));
  }
}

Taking Session::begin(const Request& request, const State::Queue& queue,
                      const std::shared_ptr<State>& state) {
  Lock lock(mutex_);
  release_finished(lock);
  while (pending_.size() == protocol::max_cache_transfers) {
    const std::shared_ptr<State> any = pending_.begin()->second;
    lock.unlock();
    os::poll_until(os::Deadline(1ms), [&] { return any->is_done(); });
    lock.lock();
  }
  if (queue && !is_watched_) {
    os::start_thread("tensorshm-cache", [self = shared_from_this()] { self->watch(); }).detach();
    is_watched_ = true;
    os::ClosedAtExit<Session>::add(shared_from_this(), true);
  }
  note_activity(queue ? CacheActivity::on_gpu : CacheActivity::on_host);
  protocol::Ticket& ticket = state->held.ticket;
  for (auto at = pending_.begin(); at != pending_.end() && at->first == ticket.flag; ++at)
    ++ticket.flag;
  ticket.value = index().flag(member_.number, ticket).load() + 1;
  const auto is_ahead = [&](std::uint32_t flag) {
    const auto other = pending_.find(flag);
    return queue && other != pending_.end() && other->second->queue == queue;
  };
  state->held.direction = request.direction;
  Taking taking = blocks_.begin(request.keys, is_ahead, state->held);
  pending_[ticket.flag] = state;
  if (queue) wake_.notify_one();
  return taking;
}

void Session::set_flag(StreamRef stream, Backend* gpu, protocol::Ticket ticket) const {
  os::SharedWord<std::uint32_t>& flag = index().flag(member_.number, ticket);
  if (gpu == nullptr) return flag.store(ticket.value);
  gpu->flags().set(stream, flag.address(), ticket.value);
}

// A part of the copy may be queued, so the blocks are held until the stream has passed it.
void Session::abandon(StreamRef stream, Backend* gpu, const State& state) noexcept {
  blocks_.discard(state.held);
  try {
    set_flag(stream, gpu, state.held.ticket);
  } catch (const Error&) {
    release_after_work({gpu}, {},
                       {nullptr, [self = shared_from_this(), ticket = state.held.ticket](
                                     void* /*nothing*/) { self->set_flag({}, nullptr, ticket); }});
  }
}

void Session::clear() {
  Lock lock(mutex_);
  note_activity(CacheActivity::on_host);
  lock.unlock();
  blocks_.clear();
}

void Session::release_finished() { release_finished(Lock(mutex_)); }

void Session::release_finished(const Lock& /*lock*/) {
  std::erase_if(pending_, [this](const auto& item) {
    State& state = *item.second;
    if (!index().is_finished(member_.number, state.held.ticket)) return false;
    blocks_.release(state.held);
    state.is_released = true;
    return true;
  });
}

void Session::close() {
  stop();
  Lock lock(mutex_);
  const auto all = pending_;
  lock.unlock();
  for (const auto& item : all) {
    os::poll_until(os::Deadline(forever), [&] {
      release_finished();
      return item.second->is_released || has_failed(*item.second);
    });
  }
}

void Session::stop() {
  const Lock lock(mutex_);
  is_stopped_ = true;
  wake_.notify_one();
}

void Session::watch() {
  Lock lock(mutex_);
  const auto has_failed_now = [](const auto& item) {
    const auto permit = try_to_use_driver();
    return permit && has_failed(*item.second);
  };
  for (os::Clock::time_point since = os::Clock::now();;) {
    release_finished(lock);
    if (is_stopped_ && std::ranges::all_of(pending_, has_failed_now)) break;
    if (pending_.empty()) {
      wake_.wait(lock);
      since = os::Clock::now();
    } else {
      wake_.wait_for(lock, std::clamp<os::Clock::duration>(os::back_off(os::Clock::now() - since),
                                                           200us, 2ms));
    }
  }
  is_watched_ = false;
}

}  // namespace cache
}  // namespace tensorshm
