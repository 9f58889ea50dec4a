#pragma once

#include <string>
#include <string_view>

#include "protocol/board.hpp"

namespace tensorshm::group {

/// "rank 2" or "ranks 1, 3".
std::string describe_ranks(protocol::Ranks ranks);

/// Throws the error that stands for the board's failure, if it has one.
void throw_mishap(const protocol::Board& board, std::string_view name);

}  // namespace tensorshm::group
