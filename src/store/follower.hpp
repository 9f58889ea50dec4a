#pragma once

#include "tensorshm/follower.hpp"

namespace tensorshm {

/// For a host language's close(): a refresh that waits, now or later, throws Closed.
TENSORSHM_API void end_waits(const Follower& follower);

}  // namespace tensorshm
