#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/event.hpp"

namespace tensorshm {

/// Fills what the link has to spare while its owner registers a source from the front: a thread
/// copies the source's tail, backwards, into pinned slots, until the two meet. A second such thread
/// would gain a twentieth, for two fifths more processor time.
///
/// A registration holds the driver's lock, so that thread calls no driver, and the owner queues its
/// slots between two registrations.
class TailStager {
 public:
  /// Unless it `helps`, it leaves all to the owner. So it does while another has the slots.
  TailStager(Backend& gpu, StreamRef stream, const std::byte* source, Range target, bool helps);
  TailStager(const TailStager&) = delete;
  TailStager& operator=(const TailStager&) = delete;
  ~TailStager() { stop(); }

  /// Leaves the owner the bytes before `end`, as far as they are not staged. Gives where that is.
  std::uint64_t claim_up_to(std::uint64_t end);
  /// Queues the slots that are full, and frees those that have arrived.
  void send();
  /// Queues the last ones. The stream must be waited for before this is destroyed.
  void finish();

 private:
  struct Slots;
  struct Slot {
    enum class State : std::uint8_t { free, filling, full, sent };
    State state = State::free;
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
  };

  void fill();
  void stop();

  Backend& gpu_;
  StreamRef stream_;
  const std::byte* source_;
  Range target_;
  Slots& kept_;
  std::unique_lock<std::mutex> has_slots_;
  std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<Slot> slots_;
  std::vector<Event> arrivals_;
  std::uint64_t front_ = 0;
  std::uint64_t back_;
  std::thread thread_;
};

}  // namespace tensorshm
