#include "daemon/channels/channels.hpp"

#include "os/process.hpp"
#include "protocol/channel_tail.hpp"

namespace tensorshm::daemon {

Channels::Channels(Context& context)
    : Registry(context, {protocol::NameKind::channel, "a", "channel", "channels",
                         "read it with receiver()"}) {
  context.router.offer(protocol::strict_feature);
  context.router.on(*this, &Channels::join);
  context.router.on(*this, &Channels::add_ring);
  context.router.on(*this, &Channels::next_ring);
  context.router.on<protocol::NextChannel>(
      [this](Call& call, const auto& next) { next_report(call, next); });
  context.state.for_each<EndingRecord>([this](const auto& name, auto ending, const auto& /*fds*/) {
    unheard_endings_[name].record = ending;
  });
  context.state.for_each<FailureRecord>([this](const auto& name, auto /*record*/, auto& /*fds*/) {
    unheard_endings_[name].has_failure = true;
  });
  context.account.on_reading([this] { recount(); });
  settle_all();  // A poke may have been read and not acted on.
}

void Channels::recount() {
  if (os::Clock::now() - last_recount_ < std::chrono::milliseconds(100)) return;
  for (Channel& channel : all()) channel.recount();
  last_recount_ = os::Clock::now();
}

void Channels::join(Call& call, const protocol::Join& request) {
  context().names.check(request.name, *this);
  call.log("joins channel", request.name);
  os::Fd liveness_pipe = call.take_last_fd();
  Ending earlier;
  const auto make = [&] {
    os::Fd control = os::make_memfd("tensorshm-hub", sizeof(protocol::ChannelMemory));
    const Ending ending = take_ending(request.name);
    if (!request.broadcast) earlier = ending;
    return std::pair(Saved{.id = os::random_id(), .senders_joined = earlier.record.senders},
                     std::move(control));
  };
  find_or_make(request.name, request.layout, make, [&](Channel& channel) {
    if (earlier.has_failure) channel.note_failure(protocol::earlier_sender);
    const protocol::MemberId member_id =
        channel.join(request, std::move(liveness_pipe), call.session.peer().shown);
    call.session.reply(protocol::Join::Reply{channel.saved().id, member_id},
                       {channel.control_fd()});
  });
}

void Channels::add_ring(Call& call, const protocol::AddRing& request) {
  at(request.name, request.channel).add_ring(request.ring, std::move(call.fds));
  call.session.reply(protocol::Nothing{});
}

void Channels::next_ring(Call& call, const protocol::NextRing& request) {
  std::vector<os::SharedFd> fds;
  const auto reply = at(request.name, request.channel).next_ring(request.after, fds);
  call.session.reply(reply, fds);
}

void Channels::on_removal(const std::string& name) {
  if (Channel* channel = find(name)) channel->remove();
  settle(name);
  take_ending(name);
}

void Channels::on_end(const std::string& name, const Channel& ending) {
  constexpr std::size_t most_endings = 4096;
  const std::uint64_t count = ending.unheard_endings();
  if (count == 0) return;
  if (unheard_endings_.size() == most_endings) take_ending(unheard_endings_.begin()->first);
  const EndingRecord record{count, os::Clock::now().time_since_epoch().count()};
  unheard_endings_[name] = {record, ending.has_failure()};
  context().state.put(name, record);
  if (ending.has_failure()) context().state.put(name, FailureRecord{});
}

Channels::Ending Channels::take_ending(const std::string& name) {
  const auto ending = unheard_endings_.extract(name);
  if (!ending) return {};
  context().state.erase<EndingRecord>(ending.key());
  if (ending.mapped().has_failure) context().state.erase<FailureRecord>(ending.key());
  // Later, it is more likely another run's receiver, whose senders are yet to come.
  const os::Clock::time_point at{os::Clock::duration(ending.mapped().record.at)};
  return os::Clock::now() - at < std::chrono::seconds(30) ? ending.mapped() : Ending{};
}

}  // namespace tensorshm::daemon
