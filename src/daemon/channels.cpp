#include "daemon/channels.hpp"

#include "core/limits.hpp"
#include "daemon/registry.hpp"
#include "os/process.hpp"

namespace tensorshm::daemon {
namespace {

const std::string ending_prefix = "ending/";

}  // namespace

Channels::Channels(Events& events, Ledger& ledger, Closer& closer, Quota& quota)
    : context_{events, ledger, closer, quota,
               [this](std::string name) { settle(std::move(name)); }} {
  std::vector<std::string> names;
  ledger.for_each<Channel::State>(Channel::prefix,
                                  [&](const auto& name, const auto& state, const auto& fds) {
                                    channels_.try_emplace(name, context_, name, state, fds.at(0));
                                    names.push_back(name);
                                  });
  ledger.for_each<Ending>(ending_prefix, [this](const auto& name, Ending ending, const auto&) {
    unheard_endings_[name] = ending;
  });
  for (const std::string& name : names)
    settle(name);  // A poke may have been read and not acted on.
}

std::uint64_t Channels::take_ending(const std::string& name) {
  const auto ending = unheard_endings_.extract(name);
  if (!ending) return 0;
  context_.ledger.erase(ending_prefix + ending.key());
  // Later, it is more likely another run's receiver, whose senders are yet to come.
  const os::Clock::time_point at{os::Clock::duration(ending.mapped().at)};
  return os::Clock::now() - at < std::chrono::seconds(30) ? ending.mapped().senders : 0;
}

Channel* Channels::settle(std::string name) {  // NOLINT(performance-*): it may outlive its channel.
  const auto found = channels_.find(name);
  if (found == channels_.end()) return nullptr;
  if (found->second.settle()) return &found->second;
  constexpr std::size_t most_endings = 4096;
  if (const std::uint64_t count = found->second.unheard_endings(); count != 0) {
    if (unheard_endings_.size() == most_endings) take_ending(unheard_endings_.begin()->first);
    context_.ledger.put(
        ending_prefix + name,
        unheard_endings_[name] = {count, os::Clock::now().time_since_epoch().count()});
  }
  found->second.dissolve();
  channels_.erase(found);
  return nullptr;
}

bool Channels::contains(const std::string& name) { return settle(name) != nullptr; }

void Channels::join(Session& session, const protocol::Join& request, os::Fd lifeline) {
  check_layout("channel", request.layout, protocol::channel_layout);
  const std::string& name = request.name;
  check_name(name);
  Channel* channel = settle(name);
  if (channel == nullptr) {
    SharedFd hub = share(os::make_memfd("tensorshm-hub", sizeof(protocol::Hub)));
    const std::uint64_t ended = take_ending(name);
    const Channel::State state{.id = os::random_id(),
                               .senders_joined = request.broadcast ? 0 : ended};
    channel = &channels_.try_emplace(name, context_, name, state, std::move(hub)).first->second;
  }
  try {
    const protocol::Ticket ticket =
        channel->join(request, std::move(lifeline), session.peer().shown);
    session.reply(protocol::Join::Reply{channel->id(), ticket}, {channel->hub_fd()});
  } catch (const Error&) {
    settle(name);
    throw;
  }
}

void Channels::add_ring(Session& session, const protocol::AddRing& request,
                        std::vector<os::Fd> fds) {
  find_named(channels_, "channel", request.name, request.channel)
      .add_ring(request.ring, std::move(fds));
  session.reply(protocol::Nothing{});
}

void Channels::next_ring(Session& session, const protocol::NextRing& request) {
  std::vector<SharedFd> fds;
  const auto reply =
      find_named(channels_, "channel", request.name, request.channel).next_ring(request.after, fds);
  session.reply(reply, fds);
}

protocol::NextChannel::Reply Channels::next_channel(const protocol::NextChannel& request) {
  return next_report(channels_, request, [this](const auto& name) { return settle(name); });
}

void Channels::remove(const std::string& name) {
  if (const auto found = channels_.find(name); found != channels_.end()) found->second.remove();
  settle(name);
  take_ending(name);
}

}  // namespace tensorshm::daemon
