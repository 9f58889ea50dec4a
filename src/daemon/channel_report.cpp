// What `ls` shows of a channel. The rings change meanwhile, so the counts are of no one instant.

#include "daemon/channel.hpp"
#include "os/socket.hpp"

namespace tensorshm::daemon {
namespace {

std::uint64_t count_untaken(const protocol::Ring& ring, std::uint64_t sequence) {
  std::uint64_t count = 0;
  while (count < ring.depth() &&
         ring.seek(sequence).state != protocol::Ring::Probe::State::absent) {
    ++count;
    ++sequence;
  }
  return count;
}

void add_region(std::vector<Region>& regions, const Region& added) {
  if (added.bytes == 0) return;
  for (Region& region : regions) {
    if (region.kind != added.kind || region.device_uuid != added.device_uuid) continue;
    region.bytes += added.bytes;
    return;
  }
  regions.push_back(added);
}

}  // namespace

void Channel::report_ring(const KeptRing& kept, protocol::ChannelReport& report,
                          std::map<protocol::Ticket, protocol::MemberReport>& members) const {
  const protocol::Ring& ring = kept.ring;
  std::uint64_t waiting = kept.info.broadcast ? 0 : count_untaken(ring, kept.info.first_sequence);
  for (auto& [ticket, member] : members) {
    if (member.role == protocol::Role::sender) continue;
    for (std::uint32_t slot = 0; slot < ring.depth(); ++slot) {
      if (!ring.holds(ticket, slot)) continue;
      ++member.held;
      member.held_bytes += ring.slot(slot).nbytes.load();
    }
    const protocol::Ring::RowHeader& row = ring.row(ticket);
    if (!kept.info.broadcast || row.admitted.load() != ticket ||
        !hub().holder_of(ticket).is_active()) {
      continue;
    }
    std::uint64_t own =
        count_untaken(ring, std::max(row.first_sequence.load(), row.next_sequence.load()));
    if (member.role == protocol::Role::lossy_receiver) {
      own = std::min(own, members_.at(ticket).request.keep_last);
    }
    member.waiting += own;
    waiting = std::max(waiting, own);
  }
  if (const auto sender = members.find(kept.info.sender); sender != members.end()) {
    sender->second.waiting += waiting;
  }
  add_region(report.regions, kept.info.region);
  report.waiting += waiting;
  report.depth += ring.depth();
  report.capacity_bytes += kept.info.capacity_bytes;
  report.sent += ring.header().sent.load();
  report.sent_bytes += ring.header().sent_bytes.load();
}

protocol::ChannelReport Channel::report() const {
  protocol::ChannelReport report{.name = name_,
                                 .id = state_.id,
                                 .broadcast = state_.broadcast,
                                 .sent = state_.sent,
                                 .sent_bytes = state_.sent_bytes,
                                 .dropped = hub().dropped.load(),
                                 .lost = state_.lost};
  std::map<protocol::Ticket, protocol::MemberReport> members;
  for (const auto& [ticket, member] : members_) {
    if (hub().holder_of(ticket).is_present()) {
      members[ticket] = {member.process, member.request.role};
    }
  }
  for (const auto& [number, kept] : rings_) report_ring(kept, report, members);

  // With very many members, commands are cut so that the reply fits in a packet.
  constexpr std::size_t room_bytes = os::max_packet_bytes - 8192;
  constexpr std::size_t fixed_bytes = 40;
  for (auto& [ticket, member] : members) {
    std::string& command = member.process.command;
    const std::size_t share_bytes = room_bytes / members.size();
    command.resize(std::min(command.size(), share_bytes - std::min(share_bytes, fixed_bytes)));
    report.members.push_back(std::move(member));
  }
  return report;
}

}  // namespace tensorshm::daemon
