#pragma once

#include <functional>

#include "backend/backend.hpp"
#include "client/fetched.hpp"
#include "os/memfd.hpp"
#include "protocol/tier_messages.hpp"

namespace tensorshm {

/// While it lives, this thread's requests wait for holders until the deadline.
class WaitForRoom {
 public:
  explicit WaitForRoom(const os::Deadline& deadline);
  WaitForRoom(const WaitForRoom&) = delete;
  WaitForRoom& operator=(const WaitForRoom&) = delete;
  ~WaitForRoom();

 private:
  const os::Deadline* outer_;
};

/// One request for room in the daemon's account. While it is being made, this thread waits for its
/// turn, and copies to the host whatever the daemon has chosen to evict.
///
/// The room is kept until this object and its lease have gone, or until a version with the
/// request's id is published. A daemon of the first release only checks its limits.
class RoomRequest {
 public:
  /// `limit` bounds all waiting, with Timeout.
  RoomRequest(detail::Client& client, protocol::Reserve request, Seconds limit = forever);

  /// Returns once it is granted, or there is nothing to wake. Throws OutOfMemory.
  Response<protocol::Reserve> ask();
  /// From now on, it tells the daemon what the devices themselves have free. That takes time, so
  /// it starts by itself only when a limit is in the way.
  void measure_devices() { measures_ = true; }
  /// For memory that exists already, and so needs no room on its device.
  void ignore_devices() { ignores_devices_ = true; }
  /// Runs `allocate`, which must undo its work if it throws. If a device is full, it asks for room
  /// there, gives the answer to `on_answer`, and tries again unless that says no.
  void allocate(const std::function<void()>& allocate,
                const std::function<bool(Response<protocol::Reserve>)>& on_answer = {});

  /// Keeps the room beyond this object, in a forked child too.
  os::MappedFile take_lease() const { return os::MappedFile(lease_); }

 private:
  Response<protocol::Reserve> send();
  std::vector<protocol::FreeMemory> measure() const;

  detail::Client& client_;
  protocol::Reserve request_;
  os::Deadline deadline_;
  os::Fd witness_;
  os::Fd lease_;
  bool measures_ = false;
  bool ignores_devices_ = false;
  std::uint64_t margin_bytes_ = 0;
};

/// Both steps for a channel or a group, which keep the result beside the memory.
os::MappedFile reserve_and_allocate(detail::Client& client, std::vector<Region> regions,
                                    const std::function<void()>& allocate, Seconds limit = forever);

/// As Store::make_room, but it throws OutOfMemory in the place of giving false.
void make_room_on(detail::Client& client, Backend& device, std::uint64_t bytes);

}  // namespace tensorshm
