#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/manifest.hpp"
#include "tensorshm/error.hpp"

// A client sends one request and reads its reply before it sends the next. Each request names its
// reply type; a Failure may come in its place.
//
// The messages up to `last_frozen_type` never change, nor do the values that they can carry. Later
// ones and their replies are extensible, as core/codec.hpp describes. A request that some daemons
// cannot serve says so in `std::string_view feature() const`, and is sent only to one that lists
// that feature.

namespace tensorshm::protocol {

inline constexpr std::uint32_t version = 1;

enum class Type : std::uint16_t {
  failure = 0,
  hello = 1,
  stage = 2,
  more = 3,
  get = 4,
  stat = 5,
  wait = 6,
  publish = 7,
  remove = 8,
  claim = 9,
  list = 10,
  status = 11,
  stop = 12,
  join = 13,
  add_ring = 14,
  next_ring = 15,
  next_channel = 16,
  restart = 17,
  join_group = 18,
  offer = 19,
  collect = 20,
  next_group = 21,
  room = 22,
  features = 23,
  reserve = 24,
  usage = 25,
  get_held = 26,
  place = 27,
  park = 28,
  list_tiers = 29,
  join_cache = 30,
  next_cache = 31,
};

inline constexpr Type last_frozen_type = Type::room;

struct Nothing {
  static auto fields(auto& /*self*/) { return std::tie(); }
};

struct Failure {
  static constexpr Type type = Type::failure;
  ErrorCode code = ErrorCode::system;
  std::string message;
  static auto fields(auto& self) { return std::tie(self.code, self.message); }
};

/// Every release starts a connection with these bytes, and refuses another with a Failure.
struct Greeting {
  std::array<char, 4> magic{'T', 'S', 'H', 'M'};
  std::uint32_t protocol = version;
};

struct Hello {
  static constexpr Type type = Type::hello;
  using Reply = Greeting;
  Greeting greeting;
  Id process{};  ///< Tells apart clients that have one PID in different namespaces.
  std::int32_t pid = 0;
  std::string command;
  static auto fields(auto& self) {
    return std::tie(self.greeting, self.process, self.pid, self.command);
  }
};

/// Carries descriptors that belong to the next request and do not fit in its packet.
struct Stage : Nothing {
  static constexpr Type type = Type::stage;
  using Reply = Nothing;
};

/// Pulls the next batch of the last reply's descriptors.
struct More : Nothing {
  static constexpr Type type = Type::more;
  using Reply = Nothing;
};

enum class NameKind : std::uint8_t { absent, entry, channel, group };

/// Version 0 means that no entry has the name.
struct Current {
  std::uint64_t version = 0;
  Id id{};
  /// The highest version that the name has had, by which one absence differs from the next. No
  /// client of the first release reads it in the reply to a Get, so there it may say must_ask().
  std::uint64_t latest = 0;
  NameKind kind = NameKind::absent;
  std::uint64_t moves = 0;  ///< How often this version has been moved. Each move gives it a new id.
  /// Only in the reply to a Get: it grows by one with each, from a number that each server picks.
  std::uint64_t opens = 0;
  /// The entry is evicted, or others wait for its device: a Reserve to wake it has the answer.
  bool must_ask() const { return version != 0 && latest == 0; }
  friend bool operator==(const Current&, const Current&) = default;
  static auto fields(auto& self) {
    return std::tie(self.version, self.id, self.latest, self.kind, self.moves, self.opens);
  }
};

struct Stat {
  static constexpr Type type = Type::stat;
  using Reply = Current;
  std::string name;
  static auto fields(auto& self) { return std::tie(self.name); }
};

/// Unless the name is absent, the reply carries a lease on the manifest, leases on the manifests of
/// its sources, and then the segments.
struct Get {
  static constexpr Type type = Type::get;
  using Reply = Current;
  std::string name;
  std::optional<Id> known{};  ///< If this is the current id, the reply carries nothing.
  static auto fields(auto& self) { return std::tie(self.name, self.known); }
};

/// A Get that is answered once it has something to carry. Closing the connection cancels it.
struct Wait : Get {
  static constexpr Type type = Type::wait;
};

/// A Get of one version, which need no longer have the name if somebody still holds it. The reply's
/// version is 0 if it has gone.
struct GetHeld {
  static constexpr Type type = Type::get_held;
  static constexpr bool extensible = true;
  static std::string_view feature() { return "old versions"; }
  struct Reply {
    static constexpr bool extensible = true;
    Current found;
    static auto fields(auto& self) { return std::tie(self.found); }
  };
  std::string name;
  Id id{};
  static auto fields(auto& self) { return std::tie(self.name, self.id); }
};

/// Names a mutation, so that a retry after a lost reply is not applied twice.
struct RequestId {
  Id client{};
  std::uint64_t number = 0;
  friend auto operator<=>(const RequestId&, const RequestId&) = default;
};

struct RegionPart {
  Id id{};
  std::uint32_t fd_count = 0;  ///< Zero for a region that one of the sources has.
};

/// An entry that the published one is a slice of. It must be current.
struct Source {
  std::string name;
  Id id{};
  static auto fields(auto& self) { return std::tie(self.name, self.id); }
};

/// Carries the segments, the manifest, and last the owner's liveness pipe if there is an owner.
struct Publish {
  static constexpr Type type = Type::publish;
  using Reply = Current;
  RequestId request{};
  std::string name{};
  Id id{};
  std::uint64_t nbytes = 0;
  std::vector<RegionPart> regions{};
  std::optional<std::uint64_t> if_version{};
  std::optional<Id> owner{};  ///< Of a transient entry.
  bool wants_lease = false;   ///< The reply then carries one.
  std::vector<Source> sources{};
  std::vector<Id> lenders{};  ///< Those of the sources, and of their lenders, whose memory it uses.
  /// Makes it the current version over again, in other memory, if that still has this id.
  std::optional<Id> moved_from{};
  /// A move is refused unless the Get that had this was the last.
  std::optional<std::uint64_t> if_opens{};
  /// Whether the reply waits until what it replaces is freed, which is slow for host memory.
  bool waits_for_freeing = true;
  static auto fields(auto& self) {
    return std::tie(self.request, self.name, self.id, self.nbytes, self.regions, self.if_version,
                    self.owner, self.wants_lease, self.sources, self.lenders, self.moved_from,
                    self.if_opens, self.waits_for_freeing);
  }
};

/// Fails if the regions would pass one of the daemon's limits. Unlike Reserve, it keeps no room.
struct Room {
  static constexpr Type type = Type::room;
  using Reply = Nothing;
  std::vector<Region> regions;
  static auto fields(auto& self) { return std::tie(self.regions); }
};

struct Remove {
  static constexpr Type type = Type::remove;
  using Reply = Current;  ///< What was removed.
  RequestId request;
  std::string name;
  std::optional<std::uint64_t> if_version{};
  static auto fields(auto& self) { return std::tie(self.request, self.name, self.if_version); }
};

enum class Verdict : std::uint8_t {
  granted,
  changed,  ///< The name is no longer at the version that the claimant saw.
  taken,
};

/// Asks to be the one who makes `name`, and carries the claim's liveness pipe.
struct Claim {
  static constexpr Type type = Type::claim;
  using Reply = Verdict;
  std::string name;
  Id owner{};
  std::uint64_t seen_version = 0;
  bool waits = false;  ///< Then it is not answered while another has the claim.
  static auto fields(auto& self) {
    return std::tie(self.name, self.owner, self.seen_version, self.waits);
  }
};

struct HolderRecord {
  std::int32_t pid = 0;
  std::string command;
  static auto fields(auto& self) { return std::tie(self.pid, self.command); }
};

struct Listed {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t moves = 0;
  bool current = false;  ///< Else it was replaced or removed, and is still held.
  std::vector<HolderRecord> holders;
  static auto fields(auto& self) {
    return std::tie(self.name, self.version, self.moves, self.current, self.holders);
  }
};

/// One page of versions, sorted by name and version. The reply carries each one's manifest.
struct List {
  static constexpr Type type = Type::list;
  struct Reply {
    std::vector<Listed> versions;
    bool more = false;
    static auto fields(auto& self) { return std::tie(self.versions, self.more); }
  };
  std::string prefix;
  std::string after_name{};
  std::uint64_t after_version = 0;
  std::uint64_t after_moves = 0;
  static auto fields(auto& self) {
    return std::tie(self.prefix, self.after_name, self.after_version, self.after_moves);
  }
};

struct Status : Nothing {
  static constexpr Type type = Type::status;
  struct Reply {
    std::string release;
    Id daemon{};
    Id server{};                     ///< Each server that takes over has another.
    std::vector<std::int32_t> pids;  ///< The server's, and then the keeper's.
    std::uint64_t entries = 0;
    std::uint64_t nbytes = 0;
    std::uint64_t channels = 0;
    std::uint64_t clients = 0;
    std::uint64_t uptime_seconds = 0;
    std::uint64_t groups = 0;
    static auto fields(auto& self) {
      return std::tie(self.release, self.daemon, self.server, self.pids, self.entries, self.nbytes,
                      self.channels, self.clients, self.uptime_seconds, self.groups);
    }
  };
};

/// Every later release must be able to send this, and Status before it, in protocol version 1.
///
/// Carries a program, which that server is to become. The connection then ends, and the request's
/// retry reaches the next server, which answers whether it runs that program.
struct Restart {
  static constexpr Type type = Type::restart;
  using Reply = Nothing;
  Id server{};
  static auto fields(auto& self) { return std::tie(self.server); }
};

/// The first release refuses this with a FormatError and hangs up, which means that it has none.
/// Later ones answer any request that they do not know with Unsupported.
struct Features : Nothing {
  static constexpr Type type = Type::features;
  static constexpr bool extensible = true;
  struct Reply {
    static constexpr bool extensible = true;
    std::vector<std::string> names;
    static auto fields(auto& self) { return std::tie(self.names); }
  };
};

struct Stop {
  static constexpr Type type = Type::stop;
  using Reply = Nothing;
  bool force = false;
  static auto fields(auto& self) { return std::tie(self.force); }
};

}  // namespace tensorshm::protocol
