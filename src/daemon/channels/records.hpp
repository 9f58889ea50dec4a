#pragma once

#include "daemon/failover/record.hpp"
#include "protocol/ring.hpp"

namespace tensorshm::daemon {

/// Under the channel's name. Its descriptor is the control block.
struct ChannelRecord {
  static constexpr const char* prefix = "channel/";
  static constexpr std::uint32_t newest_layout = protocol::newest_channel_layout;
  Id id{};
  std::optional<bool> broadcast{};
  std::uint64_t joins = 0;
  std::uint64_t senders_joined = 0;
  std::uint64_t rings_added = 0;
  std::uint32_t next_dead_index = 0;
  bool ending_is_news = true;
  bool removed = false;
  // Those of rings that are gone, and of receivers that died.
  std::uint64_t sent = 0;
  std::uint64_t sent_bytes = 0;
  std::uint64_t lost = 0;
  std::uint32_t layout = protocol::first_channel_layout;
  static auto fields(auto& self) {
    return std::tie(self.id, self.broadcast, self.joins, self.senders_joined, self.rings_added,
                    self.next_dead_index, self.ending_is_news, self.removed, self.sent,
                    self.sent_bytes, self.lost);
  }
  static auto added_fields(auto& self) { return std::tie(self.layout); }
  bool is_sound(std::size_t fd_count) const { return fd_count == 1 && layout <= newest_layout; }
};

/// Its descriptor is its liveness pipe.
struct MemberRecord {
  static constexpr const char* prefix = "member/";
  protocol::MemberId id = 0;
  std::uint32_t layout = 0;
  std::string channel_name;
  Id request{};
  protocol::Role role = protocol::Role::sender;
  bool broadcast = false;
  bool transient = false;
  std::uint64_t keep_last = 0;
  ProcessRecord process;
  std::uint64_t join_number = 0;
  protocol::MemberId key() const { return id; }
  static auto fields(auto& self) {
    return std::tie(self.id, self.layout, self.channel_name, self.request, self.role,
                    self.broadcast, self.transient, self.keep_last, self.process, self.join_number);
  }
  static bool is_sound(std::size_t fd_count) { return fd_count == 1; }
};

/// Its descriptors are the ring, and then the segments of its region.
struct RingRecord {
  static constexpr const char* prefix = "ring/";
  std::uint64_t number = 0;
  Id id{};
  protocol::MemberId sender = 0;
  bool broadcast = false;
  std::uint32_t depth = 0;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t alignment_bytes = 0;
  std::uint64_t first_sequence = 0;
  RegionRecord region;
  bool transient = false;
  static auto fields(auto& self) {
    return std::tie(self.number, self.id, self.sender, self.broadcast, self.depth,
                    self.capacity_bytes, self.alignment_bytes, self.first_sequence, self.region,
                    self.transient);
  }
  bool is_sound(std::size_t fd_count) const {
    return fd_count > 0 && region.has_segments(fd_count - 1);
  }
};

/// Under the name of a queue whose senders ended before any receiver had joined.
struct EndingRecord {
  static constexpr const char* prefix = "ending/";
  std::uint64_t senders = 0;
  std::int64_t at = 0;  ///< In ticks of os::Clock.
  static auto fields(auto& self) { return std::tie(self.senders, self.at); }
};

/// Beside an EndingRecord, if one of those senders failed.
struct FailureRecord {
  static constexpr const char* prefix = "failure/";
  static constexpr bool is_added = true;
  static auto fields(auto& /*self*/) { return std::tie(); }
};

using ChannelRecords =
    std::tuple<ChannelRecord, MemberRecord, RingRecord, EndingRecord, FailureRecord>;

}  // namespace tensorshm::daemon
