#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "backend/event.hpp"
#include "os/wait.hpp"

namespace tensorshm {

/// Destroys `resources` on a background thread, once `gpus` and their peers have done all the work
/// that is queued by now, on any stream. Returns at once.
///
/// Waiting for a whole GPU holds up other threads' launches, so that step is left until `marks`,
/// which stand in the streams known to use the resources, have been reached.
void release_after_work(std::vector<Backend*> gpus, std::vector<Event> marks,
                        std::shared_ptr<void> resources) noexcept;

/// Keeps `owner` until the work that is queued on `stream` by now is done.
void keep_until_done(Backend& gpu, StreamRef stream, std::shared_ptr<void> owner);

/// Work that makes a stream wait for other processes.
class PeerWaits {
 public:
  PeerWaits() = default;
  PeerWaits(const PeerWaits&) = delete;
  PeerWaits& operator=(const PeerWaits&) = delete;
  virtual ~PeerWaits() = default;

  virtual bool is_blocked() const = 0;
  /// Whether some is queued that may yet block.
  virtual bool has_queued() const = 0;
};

/// Puts off releases while `waits` is blocked: waiting for the whole GPU would then hold up this
/// process's launches for as long as another process takes, which may be waiting for one of them.
void defer_drains_to(std::weak_ptr<const PeerWaits> waits);

/// Appends a mark for release_after_work(), unless that could block or disturb a graph capture.
void try_to_mark(Backend& gpu, StreamRef stream, std::vector<Event>& marks) noexcept;

/// Permission for a quick driver call from a destructor. Empty while another thread waits for a
/// whole GPU, which would hold the call up, and during exit.
std::shared_lock<std::shared_mutex> try_to_use_driver();

/// Withholds that permission, for a call that waits for a whole GPU.
[[nodiscard]] std::unique_lock<std::shared_mutex> lock_out_driver_users();

/// Waits for all of a GPU's queued work, on this thread.
void drain_now(Backend& gpu);

/// The same for the other GPUs that can reach its memory. None gets a context for this, and one
/// whose context is dead is passed over.
void drain_peers_now(Backend& gpu);

/// From then on, the driver may be gone.
bool process_is_exiting();

/// Waits for the releases that were asked for so far. False on the deadline, since one may wait
/// for a kernel that never ends.
bool finish_releases(const os::Deadline& deadline = os::Deadline(std::chrono::seconds(5)));

}  // namespace tensorshm
