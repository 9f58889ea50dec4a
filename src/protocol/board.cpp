#include "protocol/board.hpp"

namespace tensorshm::protocol {

void Board::fail(Mishap::Cause cause, int rank) {
  failure.replace(0, static_cast<std::uint32_t>(cause) << 8 | static_cast<std::uint32_t>(rank));
  for (int each = 0; each < Post::max_ranks; ++each) release(each);
  bell.wake_all();
}

std::optional<Mishap> Board::mishap() const {
  const std::uint32_t word = failure.load();
  if (word == 0) return std::nullopt;
  return Mishap{static_cast<Mishap::Cause>(word >> 8),
                static_cast<std::uint8_t>(word % Post::max_ranks)};
}

void Board::release(int rank) {
  for (unsigned& word : posts[rank].inbox) {
    std::atomic_ref(reinterpret_cast<unsigned char*>(&word)[Post::release_byte]).store(1);
  }
}

}  // namespace tensorshm::protocol
