#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "os/fd.hpp"

// A lease is an open of a file, with a read lock on the byte that has the lease's number. The
// kernel ends it when the last descriptor or mapping of that open goes, even on SIGKILL.

namespace tensorshm::os {

Fd take_lease(const Fd& file, std::uint64_t number);

/// Another open of the file, for writing too, which holds no lease.
Fd reopen(const Fd& file);
/// Makes an open that exists a lease, for every descriptor and mapping that it has.
void make_lease(const Fd& open, std::uint64_t number);

/// Ends the leases of this open, and keeps the descriptor.
void end_lease(const Fd& lease) noexcept;

/// Whether any other open of the file holds the lease `number`, or with none given, any lease.
bool is_leased(const Fd& file, std::optional<std::uint64_t> number = std::nullopt) noexcept;

/// The same for any lease whose number is at least `first` and below `end`.
bool is_leased_between(const Fd& file, std::uint64_t first, std::uint64_t end) noexcept;

/// The numbers of the leases that other opens of the file hold.
std::vector<std::uint64_t> find_leases(const Fd& file);

}  // namespace tensorshm::os
