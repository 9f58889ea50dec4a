#include "channel/sender.hpp"

#include "backend/devices.hpp"
#include "channel/fill.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/exit.hpp"
#include "tiers/room.hpp"

namespace tensorshm::detail {

using channel::Plan;
using channel::RingWriter;
using os::Progress;

SenderCore::SenderCore(const Store& store, std::string_view name, const SenderOptions& options)
    : options_(options) {
  check_name(name);
  Client::of(store)->check_open();
  if (options.depth == 0 || options.depth > protocol::max_depth) {
    fail<InvalidArgument>("the depth must be from 1 to {} messages, not {}", protocol::max_depth,
                          options.depth);
  }
  if (options.capacity_bytes == 0 || options.capacity_bytes > max_memory_bytes / 2) {
    fail<InvalidArgument>("{} bytes is no capacity that a channel can have",
                          options.capacity_bytes);
  }
  // Before joining: receivers would take a sender that then failed for one that has finished.
  std::optional<channel::BlankRing> blank;
  if (options.device) {
    blank.emplace(options, &decide_device(options.device),
                  [&](const Region& region, const auto& allocate) {
                    return reserve_and_allocate(*Client::of(store), {region}, allocate);
                  });
  }
  member_ = std::make_shared<channel::Member>(
      store, protocol::Join{.name = std::string(name),
                            .broadcast = options.mode == ChannelMode::broadcast,
                            .transient = options.transient});
  try {
    if (blank) {
      send_ring_ = std::make_shared<channel::SendRing>(member_, std::move(*blank), 0, forever);
    }
  } catch (...) {
    member_->leave(protocol::Presence::dead);
    throw;
  }
}

Backend& SenderCore::decide_device(std::optional<Device> wanted) {
  Backend* decided = device_.load(std::memory_order_acquire);
  if (decided != nullptr) return *decided;
  Backend& chosen = backend_or_default(wanted);
  return device_.compare_exchange_strong(decided, &chosen) ? chosen : *decided;
}

void SenderCore::check_open() const {
  member_->check_own_process();
  if (closed_) fail<Closed>("this sender of channel {} is closed", quote(member_->name()));
  member_->check_not_removed();
}

template <class... Given>
std::shared_ptr<const Plan> SenderCore::plan_for(const Given&... given) {
  std::unique_lock lock(mutex_);
  if (last_plan_ && last_plan_->is_for(given...)) return last_plan_;
  lock.unlock();
  std::shared_ptr<const Plan> plan = Plan::of(given...);
  lock.lock();
  return last_plan_ = std::move(plan);
}

void SenderCore::check_fits(const Plan& plan, std::size_t metadata_bytes) const {
  const std::uint64_t nbytes = plan.table().summary.nbytes;
  const std::uint64_t allowance_bytes = options_.depth * channel::padding_allowance_bytes;
  if (nbytes > options_.capacity_bytes ||
      plan.data_bytes() > options_.capacity_bytes + allowance_bytes) {
    const std::uint64_t needed = nbytes > options_.capacity_bytes ? nbytes : plan.data_bytes();
    fail<InvalidArgument>(
        "a message of {} can never fit in channel {}, whose sender has a capacity of {}; give it a "
        "capacity of at least {} bytes",
        format_bytes(needed), quote(member_->name()), format_bytes(options_.capacity_bytes),
        needed);
  }
  if (const auto notes_bytes = plan.encoded().size() + metadata_bytes;
      notes_bytes > protocol::max_notes_bytes) {
    fail<InvalidArgument>(
        "the keys and shapes of a message's {} tensors, its plain values and its metadata take {}; "
        "the limit is {}. Stack them, and send long data as tensors",
        plan.table().size(), format_bytes(notes_bytes), format_bytes(protocol::max_notes_bytes));
  }
}

std::optional<channel::StreamUse> SenderCore::resolve_stream(StreamRef stream) const {
  Backend* home = device_.load(std::memory_order_acquire);
  // A message in host memory can be a fence as well.
  if (home == nullptr || !home->device().is_gpu()) home = &backend_in_use();
  std::optional<channel::StreamUse> use = channel::StreamUse::of(*home, stream);
  if (!use) return use;
  os::ClosedAtExit<SenderCore>::arm(true);
  if (use->facts.capturing) {
    fail<InvalidArgument>(
        "the stream is capturing a graph, and sending cannot be captured; send after the replay");
  }
  return use;
}

std::shared_ptr<channel::Reserved> SenderCore::make_room(const std::shared_ptr<const Plan>& plan,
                                                         const SendOptions& options,
                                                         bool may_wait) {
  const channel::TimeLimit limit(options.timeout);
  std::string metadata;
  if (!options.metadata.empty()) {
    check_message_metadata(options.metadata);
    metadata = Encoder::of(options.metadata);
  }
  check_fits(*plan, metadata.size());
  Request request{
      {plan->table().summary.nbytes, plan->data_bytes(), plan->encoded().size() + metadata.size()},
      limit};
  if (may_wait) {
    find_space(request);
  } else if (!find_space_now(request)) {
    return nullptr;
  }
  auto reserved = std::make_shared<channel::Reserved>(
      shared_from_this(), std::move(request.send_ring), request.allocation, plan);
  reserved->describe(*plan, options, metadata);
  return reserved;
}

Reservation SenderCore::reserve(StreamRef stream, const NamedSpecs& specs,
                                const SendOptions& options) {
  check_open();
  return reserve(stream, plan_for(specs), options);
}

Reservation SenderCore::reserve(StreamRef stream, const std::shared_ptr<const Plan>& plan,
                                const SendOptions& options, std::shared_ptr<void> stream_owner) {
  check_open();
  if (plan->table().size() != 0) decide_device(std::nullopt);
  std::optional<channel::StreamUse> use = resolve_stream(stream);
  std::shared_ptr<channel::Reserved> reserved = make_room(plan, options);
  if (use) {
    use->owner = std::move(stream_owner);
    reserved->add_use(std::move(*use));
  }
  return Reservation(std::move(reserved));
}

std::shared_ptr<const Plan> SenderCore::plan_to_send(const NamedViews& tensors) {
  check_open();
  std::shared_ptr<const Plan> plan = plan_for(tensors, Plan::ties_of(tensors));
  if (!tensors.empty() && device_.load(std::memory_order_acquire) == nullptr) {
    check_fits(*plan, 0);  // A message that is refused decides nothing.
    const auto on_gpu =
        std::ranges::find_if(tensors, [](const auto& item) { return item.second.device.is_gpu(); });
    decide_device(on_gpu != tensors.end() ? on_gpu->second.device : Device::cpu());
  }
  return plan;
}

std::shared_ptr<channel::Reserved> SenderCore::room_for(const NamedViews& tensors,
                                                        const SendOptions& options, bool may_wait) {
  return make_room(plan_to_send(tensors), options, may_wait);
}

std::uint64_t SenderCore::send(StreamRef stream, const NamedViews& tensors,
                               const SendOptions& options, const std::shared_ptr<void>& owner,
                               std::optional<StreamRef> fence,
                               std::shared_ptr<channel::Reserved> room) {
  const std::shared_ptr<const Plan> plan = plan_to_send(tensors);
  if (room && &room->manifest() != &plan->table() && room->manifest().encode() != plan->encoded()) {
    fail<InvalidArgument>("a tensor changed its shape while its message waited for space");
  }
  std::optional<channel::StreamUse> use = resolve_stream(stream);
  std::optional<channel::StreamUse> also = fence ? resolve_stream(*fence) : std::nullopt;
  const auto reserved = room ? std::move(room) : make_room(plan, options);
  if (use) reserved->add_use(std::move(*use));
  if (also) reserved->add_use(std::move(*also));
  if (!tensors.empty()) channel::fill(*reserved, *device_.load(), stream, tensors, *plan, owner);
  return reserved->commit();
}

std::optional<std::uint64_t> SenderCore::publish(channel::SendRing& send_ring,
                                                 const RingWriter::Allocation& allocation,
                                                 const protocol::Ring::Envelope& envelope) {
  const std::lock_guard lock(mutex_);
  check_open();
  if (&send_ring != send_ring_.get()) return std::nullopt;
  return send_ring.writer.publish(allocation, envelope);
}

void SenderCore::abandon(channel::SendRing& send_ring, const RingWriter::Allocation& allocation) {
  const std::lock_guard lock(mutex_);
  send_ring.writer.abandon(allocation);
}

void SenderCore::wait_for_receivers(std::uint32_t count, Seconds timeout) {
  if (count >= protocol::max_members) {
    fail<InvalidArgument>("a channel has at most {} receivers beside a sender, not {}",
                          protocol::max_members - 1, count);
  }
  protocol::ChannelControl& control = member_->control();
  std::uint32_t connected = 0;
  const auto look = [&] {
    check_open();
    connected = 0;
    // The daemon may not have announced one that is still joining, which would miss a message.
    control.for_each_member([&](const protocol::MemberState& who) {
      const bool is_active = who.presence == protocol::Presence::active;
      connected += who.role != protocol::Role::sender && is_active ? 1 : 0;
    });
    if (connected >= count) return Progress::done;
    if (member_->is_orphaned()) member_->throw_orphaned("receiver");
    return Progress::idle;
  };
  check_open();
  if (!os::wait_at(control.space, os::Deadline(timeout), look,
                   [this] { member_->look_for_deaths(); })) {
    fail<Timeout>("channel {} had {} of {} receivers after {} s", quote(member_->name()), connected,
                  count, timeout.count());
  }
}

void SenderCore::close() {
  if (member_->inherited()) return;
  std::unique_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  const std::shared_ptr<channel::SendRing> send_ring = std::move(send_ring_);
  lock.unlock();
  protocol::ChannelControl& control = member_->control();
  control.space.wake_all();
  const auto look = [&] {
    const std::lock_guard guard(mutex_);
    return !send_ring || send_ring->writer.all_ready() ? Progress::done : Progress::pending;
  };
  try {
    os::wait_at(control.space, os::Deadline(forever), look,
                [&] { send_ring->mapped->check_gpus(); });
  } catch (...) {
    member_->leave(protocol::Presence::dead);
    throw;
  }
  if (has_failed_) control.failed_sender.store(member_->member_id());
  member_->leave(protocol::Presence::left);
}

}  // namespace tensorshm::detail
