#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/post.hpp"
#include "os/doorbell.hpp"

namespace tensorshm::protocol {

inline constexpr std::uint32_t group_layout = 1;

/// A bit for each rank.
using Ranks = std::uint64_t;

constexpr Ranks only(int rank) { return Ranks{1} << rank; }
constexpr Ranks all_ranks(int size) { return ~Ranks{0} >> (Post::max_ranks - size); }

/// Why a group has failed.
struct Mishap {
  enum class Cause : std::uint8_t {
    died = 1,
    left,
    gave_up,    ///< An error or an interrupt ended one of the rank's calls halfway.
    timed_out,  ///< The rank waited too long, for those in its `awaited`.
    clashed,
    removed,
  };
  Cause cause = Cause::died;
  std::uint8_t rank = 0;
};

/// The memory that a group's ranks and the daemon share.
struct Board {
  /// The first to fail the group gives the reason. Every wait ends, on GPUs too.
  void fail(Mishap::Cause cause, int rank);
  std::optional<Mishap> mishap() const;
  /// Ends the waits of one rank's streams, those to come too.
  void release(int rank);

  std::array<Post, Post::max_ranks> posts;
  os::SharedWord<Ranks> seated;  ///< Set by the daemon. Once it is full, it stays so.
  os::SharedWord<Ranks> leased;  ///< Those that hold the lease with their rank's number.
  os::SharedWord<Ranks> left;
  os::SharedWord<std::uint32_t> failure;
  os::Doorbell bell;
  std::array<os::SharedWord<Ranks>, Post::max_ranks> awaited;
  std::array<os::SharedWord<std::int32_t>, Post::max_ranks> pids;
};

}  // namespace tensorshm::protocol
