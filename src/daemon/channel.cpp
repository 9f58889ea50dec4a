#include "daemon/channel.hpp"

#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace tensorshm::daemon {

using protocol::Occupant;
using protocol::Presence;
using protocol::Role;
using protocol::Ticket;

Channel::KeptRing::KeptRing(const Added& added, std::vector<SharedFd> fds, Quota& quota)
    : Added(added),
      fds(std::move(fds)),
      memory(*this->fds.at(0), protocol::Ring::size_bytes(info.depth)),
      ring(memory.bytes(), info.depth),
      charges(quota.charge({&info.region, 1})) {}

Channel::Channel(const Context& context, std::string name, const State& state, SharedFd hub)
    : context_(context),
      name_(std::move(name)),
      state_(state),
      hub_fd_(std::move(hub)),
      hub_memory_(*hub_fd_, sizeof(protocol::Hub)) {
  context.ledger.for_each<Joined>(
      key_of("member"),
      [this](const auto&, const Joined& joined, const auto& fds) { watch(joined, fds.at(0)); });
  context.ledger.for_each<Added>(key_of("ring"),
                                 [this](const auto&, const Added& added, const auto& fds) {
                                   rings_.try_emplace(added.number, added, fds, context_.quota);
                                 });
  update_hub();
}

std::string Channel::key_of(const char* kind, std::optional<std::uint64_t> number) const {
  return fmt::format("{}/{:02x}/{}", kind, fmt::join(state_.id, ""),
                     number ? std::to_string(*number) : "");
}

void Channel::commit() {
  context_.ledger.put(prefix + name_, state_, {hub_fd_});
  context_.ledger.commit();
}

// A server may die anywhere in here, and the next does it all again.
void Channel::update_hub() {
  hub().layout.store(protocol::channel_layout);
  for (const auto& [ticket, member] : members_) {
    const bool is_seated = hub().occupant(protocol::seat_of(ticket)).ticket == ticket;
    if (member.join_number != state_.joins || is_seated) continue;
    hub().seat({ticket, member.request.role, Presence::joining}, member.process.pid);
  }
  hub().senders_joined.store(state_.senders_joined);
  hub().rings_added.store(state_.rings_added);
  hub().removed.store(state_.removed ? 1 : 0);
  hub().announce_change();
}

void Channel::watch(const Joined& joined, const SharedFd& lifeline) {
  members_.try_emplace(joined.ticket, joined, context_.events, lifeline,
                       [this, ticket = joined.ticket] { on_lifeline(ticket); });
}

Ticket Channel::join(const protocol::Join& request, os::Fd lifeline,
                     const protocol::HolderRecord& process) {
  for (const auto& [ticket, member] : members_) {
    if (member.request.member == request.member) return ticket;
  }
  if (request.role > Role::lossy_receiver) fail<FormatError>("a member has no such role");
  if (request.role == Role::sender) check_mode(request.broadcast);
  constexpr std::uint64_t counts_in_a_ticket = (std::uint64_t{1} << 32) / protocol::seat_count - 1;
  const auto ticket = static_cast<Ticket>(
      (state_.joins % counts_in_a_ticket + 1) * protocol::seat_count + free_seat());
  os::make_nonblocking(lifeline);
  const Joined joined{ticket, request, process, state_.joins + 1};
  const SharedFd shared = share(std::move(lifeline));
  watch(joined, shared);
  ++state_.joins;
  if (request.role == Role::sender) {
    state_.broadcast = request.broadcast;
    ++state_.senders_joined;
  }
  if (request.role != Role::sender || request.broadcast || request.transient) {
    state_.ending_is_news = false;
  }
  context_.ledger.put(key_of("member", ticket), joined, {shared});
  commit();
  update_hub();
  return ticket;
}

void Channel::check_mode(bool broadcast) const {
  const bool has_sender = std::ranges::any_of(members_, [this](const auto& item) {
    return item.second.request.role == Role::sender && hub().holder_of(item.first).is_active();
  });
  if (state_.broadcast == broadcast || (!has_sender && rings_.empty())) return;
  fail<Conflict>("channel {} is in {} mode; give every sender the same mode, or use another name",
                 quote(name_), broadcast ? "queue" : "broadcast");
}

std::uint32_t Channel::free_seat() {
  for (std::uint32_t seat = 0; seat < protocol::seat_count; ++seat) {
    const Occupant last = hub().occupant(seat);
    const bool gpu_may_write = last.role != Role::sender && last.presence == Presence::dead &&
                               hub().seats[seat].uses_gpu.load() != 0;
    if (!last.is_present() && !gpu_may_write) return seat;
  }
  // Only after about a thousand more deaths does such a seat come round again.
  for (std::uint32_t tries = 0; tries < protocol::seat_count; ++tries) {
    const std::uint32_t seat = state_.next_dead_seat++ % protocol::seat_count;
    if (!hub().occupant(seat).is_present()) return seat;
  }
  fail<InvalidArgument>("channel {} has {} senders and receivers, which is the limit", quote(name_),
                        protocol::seat_count);
}

void Channel::on_lifeline(Ticket ticket) {
  if (os::drain_lifeline(members_.at(ticket).lifeline.fd())) {
    // Counted first: once the death is marked, senders take the slots back.
    if (const Occupant ended = hub().holder_of(ticket);
        ended.is_present() && ended.role != Role::sender) {
      for (const auto& [number, kept] : rings_) {
        for (std::uint32_t slot = 0; slot < kept.ring.depth(); ++slot) {
          state_.lost += kept.ring.holds(ticket, slot) ? 1 : 0;
        }
      }
    }
    hub().set_presence(ticket, Presence::dead);
    members_.erase(ticket);
    context_.ledger.erase(key_of("member", ticket));
    commit();
  }
  context_.on_change(name_);
}

void Channel::add_ring(const protocol::RingInfo& info, std::vector<os::Fd> fds) {
  for (const auto& [number, kept] : rings_) {
    if (kept.info.id == info.id) return;
  }
  const auto sender = members_.find(info.sender);
  if (sender == members_.end()) fail<Closed>("the sender has left channel {}", quote(name_));
  if (info.region.segment_bytes == 0 || fds.size() != 1 + info.region.segment_count()) {
    fail<FormatError>("a message lacks a ring's descriptors");
  }
  const Added added{state_.rings_added + 1, info, sender->second.request.transient};
  std::vector<SharedFd> shared;
  for (os::Fd& fd : fds) shared.push_back(share(std::move(fd)));
  rings_.try_emplace(added.number, added, shared, context_.quota);
  ++state_.rings_added;
  context_.ledger.put(key_of("ring", added.number), added, shared);
  commit();
  update_hub();
}

protocol::NextRing::Reply Channel::next_ring(std::uint64_t after,
                                             std::vector<SharedFd>& fds) const {
  const auto found = rings_.upper_bound(after);
  if (found == rings_.end()) return {state_.rings_added};
  const KeptRing& kept = found->second;
  fds = kept.fds;
  return {found->first, kept.info};
}

bool Channel::is_needed(KeptRing& kept) const {
  if (state_.removed) return false;
  const bool sender_lives = hub().holder_of(kept.info.sender).is_active();
  if (sender_lives && kept.ring.header().retired.load() == 0) return true;
  if (!kept.ended_at) kept.ended_at = state_.joins;
  std::uint64_t sequence = kept.info.first_sequence;
  if (kept.ring.seek(sequence).state != protocol::Ring::Probe::State::whole) return false;
  if (!kept.info.broadcast && (sender_lives || !kept.transient)) return true;
  return std::ranges::any_of(members_, [&](const auto& item) {
    const auto& [ticket, member] = item;
    const bool has_it = hub().seats[protocol::seat_of(ticket)].rings_seen.load() >= kept.number;
    return member.request.role != Role::sender && member.join_number <= *kept.ended_at &&
           hub().holder_of(ticket).is_active() && !(kept.info.broadcast && has_it);
  });
}

void Channel::release(KeptRing& kept) {
  state_.sent += kept.ring.header().sent.load();
  state_.sent_bytes += kept.ring.header().sent_bytes.load();
  context_.ledger.erase(key_of("ring", kept.number));
  commit();
  context_.closer.close(std::move(kept.fds), kept.info.region.bytes);
}

void Channel::remove() {
  state_.removed = true;
  commit();
  update_hub();
}

void Channel::dissolve() {
  for (const auto& [ticket, member] : members_) context_.ledger.erase(key_of("member", ticket));
  context_.ledger.erase(prefix + name_);
}

bool Channel::settle() {
  for (auto at = rings_.begin(); at != rings_.end();) {
    if (is_needed(at->second)) {
      ++at;
      continue;
    }
    release(at->second);
    at = rings_.erase(at);
  }
  if (state_.removed) return false;
  return !rings_.empty() || std::ranges::any_of(members_, [this](const auto& item) {
    return hub().holder_of(item.first).is_active();
  });
}

std::uint64_t Channel::unheard_endings() const {
  const bool is_news = state_.ending_is_news && !state_.removed && hub().lost_sender.load() == 0;
  return is_news ? state_.senders_joined : 0;
}

}  // namespace tensorshm::daemon
