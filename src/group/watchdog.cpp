#include "group/watchdog.hpp"

#include <bit>

#include "backend/portable.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"

namespace tensorshm::group {

using protocol::Ranks;
using Cause = protocol::Mishap::Cause;

Ranks ranks_behind(const protocol::Board& board, int rank, int size) {
  const std::uint64_t step = load_shared(board.posts[rank].step);
  Ranks behind = 0;
  for (int other = 0; other < size; ++other) {
    if (load_shared(board.posts[other].step) < step) behind |= protocol::only(other);
  }
  return behind;
}

void fail_if_stuck(protocol::Board& board, int rank, int size) {
  if (load_shared(board.posts[rank].clashed) != 0) board.fail(Cause::clashed, rank);
  const Ranks left = board.left.load();  // First: a rank's last step comes before its leaving.
  if (const Ranks lost = left & ranks_behind(board, rank, size); lost != 0) {
    board.fail(Cause::left, std::countr_zero(lost));
  }
}

Watchdog::Watchdog(protocol::Board& board, const os::Fd& lease, int rank, int size, Seconds timeout)
    : board_(board),
      lease_(lease),
      rank_(rank),
      size_(size),
      timeout_(timeout),
      thread_(os::start_thread("tensorshm-watch", [this] { watch(); })) {}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Watchdog::watch() {
  constexpr std::chrono::milliseconds tick{50};
  std::uint64_t step = 0;
  // Counted in ticks, so that a job that is suspended and resumed as a whole goes on.
  Seconds waited{0};
  std::unique_lock lock(mutex_);
  while (!board_.mishap()) {
    if (wake_.wait_for(lock, tick, [this] { return stopping_; })) return;
    look_for_deaths();
    fail_if_stuck(board_, rank_, size_);
    const Ranks behind = ranks_behind(board_, rank_, size_);
    const std::uint64_t before = std::exchange(step, load_shared(board_.posts[rank_].step));
    waited = behind != 0 && step == before ? waited + Seconds(tick) : Seconds::zero();
    if (waited > Seconds::zero() && waited >= timeout_) {
      board_.awaited[rank_].store(behind);
      board_.fail(Cause::timed_out, rank_);
    }
  }
  board_.release(rank_);  // Whoever failed the group may have been killed halfway.
  board_.bell.wake_all();
}

// The daemon reports a death at once. This is for when it is gone.
void Watchdog::look_for_deaths() {
  const Ranks others = board_.leased.load() & ~protocol::only(rank_);
  for (int other = 0; other < size_; ++other) {
    const Ranks bit = protocol::only(other);
    if ((others & bit) != 0 && !os::is_leased(lease_, other) && (board_.left.load() & bit) == 0) {
      board_.fail(Cause::died, other);
    }
  }
}

}  // namespace tensorshm::group
