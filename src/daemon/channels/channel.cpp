#include "daemon/channels/channel.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"
#include "os/lease.hpp"

namespace tensorshm::daemon {

using protocol::MemberId;
using protocol::MemberState;
using protocol::Presence;
using protocol::Role;

Channel::KeptRing::KeptRing(const RingRecord& saved, std::vector<os::SharedFd> fds,
                            MemoryAccount& account)
    : number(saved.number),
      info{saved.id,
           saved.sender,
           saved.broadcast,
           saved.depth,
           saved.capacity_bytes,
           saved.alignment_bytes,
           saved.first_sequence,
           convert<Region>(saved.region)},
      transient(saved.transient),
      fds(std::move(fds)),
      memory(*this->fds.at(0), protocol::Ring::size_bytes(info.depth)),
      ring(memory.bytes(), info.depth),
      charge(account.charge(footprint())) {}

Channel::Channel(Context& context, std::string name, const Saved& saved, os::SharedFd control,
                 const std::function<void()>& on_change)
    : context_(context),
      name_(std::move(name)),
      saved_(saved),
      control_fd_(std::move(control)),
      control_memory_(*control_fd_, sizeof(protocol::ChannelControl)),
      control_charge_(context.account.charge({.overhead_bytes = control_fd_->size_bytes()})),
      roster_(context.events, context.state, saved.id, [this, on_change](MemberId member_id) {
        mark_if_dead(member_id);
        on_change();
      }) {
  context.state.for_each<RingRecord>(
      [this](const auto& /*name*/, const RingRecord& ring, const auto& fds) {
        rings_.try_emplace(ring.number, ring, fds, context_.account);
      },
      scope_of(saved.id));
  update_control();
}

std::string Channel::ring_name(std::uint64_t number) const {
  return scope_of(saved_.id) + std::to_string(number);
}

void Channel::commit() {
  context_.state.put(name_, saved_, {control_fd_});
  context_.state.commit();
}

// A server may die anywhere in here, and the next does it all again.
void Channel::update_control() {
  control().layout.store(saved_.layout);
  for (const Member& member : roster_.members()) {
    const bool is_admitted =
        control().member_at(protocol::member_index(member.id)).member_id == member.id;
    if (member.join_number != saved_.joins || is_admitted) continue;
    control().admit({member.id, member.role, Presence::joining}, member.process.pid);
  }
  control().senders_joined.store(saved_.senders_joined);
  control().rings_added.store(saved_.rings_added);
  control().removed.store(saved_.removed ? 1 : 0);
  control().announce_change();
}

MemberId Channel::join(const protocol::Join& request, os::Fd liveness_pipe,
                       const protocol::HolderRecord& process) {
  if (const Member* member = roster_.joined_by(request.member)) return member->id;
  if (request.role > Role::lossy_receiver) fail<FormatError>("a member has no such role");
  if (request.role == Role::sender) check_mode(request.broadcast);
  constexpr std::uint64_t counts_in_an_id = (std::uint64_t{1} << 32) / protocol::max_members - 1;
  const auto member_id = static_cast<MemberId>(
      (saved_.joins % counts_in_an_id + 1) * protocol::max_members + free_index());
  roster_.admit(
      {member_id, request.layout, name_, request.member, request.role, request.broadcast,
       request.transient, request.keep_last, convert<ProcessRecord>(process), saved_.joins + 1},
      std::move(liveness_pipe));
  ++saved_.joins;
  if (request.role == Role::sender) {
    saved_.broadcast = request.broadcast;
    ++saved_.senders_joined;
  }
  if (request.role != Role::sender || request.broadcast || request.transient) {
    saved_.ending_is_news = false;
  }
  commit();
  update_control();
  return member_id;
}

void Channel::check_mode(bool broadcast) const {
  const bool has_sender = std::ranges::any_of(roster_.members(), [this](const Member& member) {
    return member.role == Role::sender && control().state_of(member.id).is_active();
  });
  if (saved_.broadcast == broadcast || (!has_sender && rings_.empty())) return;
  fail<Conflict>("channel {} is in {} mode; give every sender the same mode, or use another name",
                 quote(name_), broadcast ? "queue" : "broadcast");
}

std::uint32_t Channel::free_index() {
  for (std::uint32_t index = 0; index < protocol::max_members; ++index) {
    const MemberState last = control().member_at(index);
    const bool gpu_may_write = last.role != Role::sender && last.presence == Presence::dead &&
                               control().members[index].uses_gpu.load() != 0;
    if (!last.is_present() && !gpu_may_write) return index;
  }
  // Only after about a thousand more deaths does such a member slot come round again.
  for (std::uint32_t tries = 0; tries < protocol::max_members; ++tries) {
    const std::uint32_t index = saved_.next_dead_index++ % protocol::max_members;
    if (!control().member_at(index).is_present()) return index;
  }
  fail<InvalidArgument>("channel {} has {} senders and receivers, which is the limit", quote(name_),
                        protocol::max_members);
}

void Channel::mark_if_dead(MemberId member_id) {
  if (!roster_.at(member_id).has_ended()) return;
  const MemberState ended = control().state_of(member_id);
  // A member of the first release may have marked the death.
  if (ended.role == Role::sender && ended.presence == Presence::dead) note_failure(member_id);
  // Counted first: once the death is marked, senders take the slots back.
  if (ended.is_present() && ended.role != Role::sender) {
    for (const auto& [number, kept] : rings_) {
      for (std::uint32_t slot = 0; slot < kept.ring.depth(); ++slot) {
        saved_.lost += kept.ring.holds(member_id, slot) ? 1 : 0;
      }
    }
  }
  control().set_presence(member_id, Presence::dead);
  roster_.erase(member_id);
  commit();
}

void Channel::add_ring(const protocol::RingInfo& info, std::vector<os::Fd> fds) {
  for (const auto& [number, kept] : rings_) {
    if (kept.info.id == info.id) return;
  }
  const Member* sender = roster_.find(info.sender);
  if (sender == nullptr) fail<Closed>("the sender has left channel {}", quote(name_));
  if (info.region.segment_bytes == 0 || fds.size() != 1 + info.region.segment_count()) {
    fail<FormatError>("a message lacks a ring's descriptors");
  }
  context_.account.check_room({{info.region}, fds[0].allocated_bytes()});
  os::make_lease(fds[0], 0);
  fds[0] = os::reopen(fds[0]);
  const RingRecord added{saved_.rings_added + 1,
                         info.id,
                         info.sender,
                         info.broadcast,
                         info.depth,
                         info.capacity_bytes,
                         info.alignment_bytes,
                         info.first_sequence,
                         convert<RegionRecord>(info.region),
                         sender->transient};
  std::vector<os::SharedFd> shared;
  for (os::Fd& fd : fds) shared.push_back(os::share(std::move(fd)));
  rings_.try_emplace(added.number, added, shared, context_.account);
  ++saved_.rings_added;
  context_.state.put(ring_name(added.number), added, shared);
  commit();
  update_control();
}

protocol::NextRing::Reply Channel::next_ring(std::uint64_t after,
                                             std::vector<os::SharedFd>& fds) const {
  const auto found = rings_.upper_bound(after);
  if (found == rings_.end()) return {saved_.rings_added};
  const KeptRing& kept = found->second;
  fds = kept.fds;
  fds[0] = os::share(os::reopen(*fds[0]));
  os::make_lease(*fds[0], 0);
  return {found->first, kept.info};
}

bool Channel::is_needed(KeptRing& kept) const {
  if (saved_.removed) return false;
  const bool sender_lives = control().state_of(kept.info.sender).is_active();
  if (sender_lives && kept.ring.header().retired.load() == 0) return true;
  if (!kept.ended_at) kept.ended_at = saved_.joins;
  std::uint64_t sequence = kept.info.first_sequence;
  if (kept.ring.seek(sequence).state != protocol::Ring::Probe::State::ready) return false;
  if (!kept.info.broadcast && (sender_lives || !kept.transient)) return true;
  return std::ranges::any_of(roster_.members(), [&](const Member& member) {
    const MemberId member_id = member.id;
    const bool has_it =
        control().members[protocol::member_index(member_id)].rings_seen.load() >= kept.number;
    return member.role != Role::sender && member.join_number <= *kept.ended_at &&
           control().state_of(member_id).is_active() && !(kept.info.broadcast && has_it);
  });
}

void Channel::release(KeptRing& kept) {
  saved_.sent += kept.ring.header().sent.load();
  saved_.sent_bytes += kept.ring.header().sent_bytes.load();
  context_.state.erase<RingRecord>(ring_name(kept.number));
  if (os::is_leased(*kept.fds[0]))
    context_.reservations.add(kept.info.id, kept.footprint(), kept.fds[0]);
  commit();
  context_.closer.close({{}, std::move(kept.fds), kept.info.region.bytes});
}

void Channel::recount() {
  for (auto& [number, kept] : rings_) kept.charge = context_.account.charge(kept.footprint());
}

void Channel::remove() {
  saved_.removed = true;
  commit();
  update_control();
}

void Channel::dissolve() {
  invariant(rings_.empty(), "a channel ends only when no receiver can need its rings");
  roster_.clear();
  context_.state.erase<Saved>(name_);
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
  if (saved_.removed) return false;
  return !rings_.empty() || std::ranges::any_of(roster_.members(), [this](const Member& member) {
    return control().state_of(member.id).is_active();
  });
}

std::uint64_t Channel::unheard_endings() const {
  const bool is_news =
      saved_.ending_is_news && !saved_.removed && control().lost_sender.load() == 0;
  return is_news ? saved_.senders_joined : 0;
}

}  // namespace tensorshm::daemon
