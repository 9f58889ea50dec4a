#include "tiers/room.hpp"

#include <array>
#include <set>

#include "backend/devices.hpp"
#include "client/account.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "memory/release.hpp"
#include "os/lease.hpp"
#include "os/process.hpp"
#include "tiers/version_copy.hpp"

namespace tensorshm {
namespace {

using namespace std::chrono_literals;
using Step = protocol::Reserve::Step;
using Purpose = protocol::Reserve::Purpose;

thread_local const os::Deadline* room_deadline = nullptr;

}  // namespace

WaitForRoom::WaitForRoom(const os::Deadline& deadline)
    : outer_(std::exchange(room_deadline, &deadline)) {}

WaitForRoom::~WaitForRoom() { room_deadline = outer_; }

RoomRequest::RoomRequest(detail::Client& client, protocol::Reserve request, Seconds limit)
    : client_(client),
      request_(std::move(request)),
      deadline_(limit),
      witness_(os::make_sealed_memfd("tensorshm-reservation", "reserved")),
      lease_(os::take_lease(witness_, 0)) {
  if (room_deadline == nullptr || request_.purpose == Purpose::spare) return;
  request_.timeout_milliseconds =
      std::chrono::ceil<std::chrono::milliseconds>(room_deadline->left()).count();
}

std::vector<protocol::FreeMemory> RoomRequest::measure() const {
  if (ignores_devices_) return {};
  std::set<Backend*> devices{&backend_for(Device::cpu())};
  for (const Region& region : request_.regions) devices.insert(&backend_for(region));
  std::vector<protocol::FreeMemory> free;
  for (Backend* device : devices) {
    if (const std::optional<std::uint64_t> bytes = device->memory().free_bytes()) {
      const std::uint64_t margin = device->device().is_gpu() ? margin_bytes_ : 0;
      free.push_back({device->device().kind, device->uuid(), *bytes - std::min(*bytes, margin)});
    }
  }
  return free;
}

Response<protocol::Reserve> RoomRequest::send() {
  if (measures_) request_.free = measure();
  try {
    return client_.call(request_, std::array{witness_.get()}, deadline_.left());
  } catch (const Unsupported&) {
    if (request_.purpose == Purpose::wake) throw;
    client_.call(protocol::Room{request_.regions}, {}, deadline_.left());
    return {};
  }
}

Response<protocol::Reserve> RoomRequest::ask() {
  // Victims that are opened or replaced while they are copied could keep this going for ever.
  constexpr int most_vain_copies = 16;
  const os::Clock::time_point start = os::Clock::now();
  for (int vain_copies = 0;;) {
    Response<protocol::Reserve> response = send();
    const protocol::Reserve::Reply& reply = response.body;
    if (!reply.regions.empty()) request_.regions = reply.regions;
    if (reply.step == Step::granted || reply.step == Step::open) return response;
    if (deadline_.passed())
      fail<Timeout>("there was no room in time, as entries had to give way; wait longer");
    if (reply.step == Step::copy) {
      const bool is_made = in_context(
          [&] { return "cannot evict " + quote(reply.name); },
          [&] { return make_spare(client_, reply.name, {reply.found, std::move(response.fds)}); });
      if (!is_made && ++vain_copies == most_vain_copies)
        fail<OutOfMemory>("each entry that was to give way was opened or replaced; try again");
    } else if (!std::exchange(measures_, true)) {
      // What this process has just dropped may be all that is in the way.
      finish_releases(os::Deadline(deadline_.left(1s)));
    } else {
      os::check_interrupt();
      std::this_thread::sleep_for(
          std::max<os::Clock::duration>(os::back_off(os::Clock::now() - start), 1ms));
    }
  }
}

void RoomRequest::allocate(const std::function<void()>& allocate,
                           const std::function<bool(Response<protocol::Reserve>)>& on_answer) {
  // Others allocate meanwhile, and a driver needs a little more than it hands out.
  constexpr int most_tries = 6;
  constexpr std::uint64_t margin_step_bytes = 32 << 20;
  for (int tries = 1;; ++tries) {
    try {
      return allocate();
    } catch (const OutOfMemory& full) {
      // The daemon may still have an old version whose last holder has just let go.
      if (tries == most_tries || !wait_for_freeing(client_, deadline_.left())) throw;
      margin_bytes_ = (tries - 1) * margin_step_bytes;
      measure_devices();
      try {
        Response<protocol::Reserve> response = ask();
        if (on_answer && !on_answer(std::move(response))) return;
      } catch (const OutOfMemory& refusal) {
        fail<OutOfMemory>("{}, and {}", full.what(), refusal.what());
      }
    }
  }
}

os::MappedFile reserve_and_allocate(detail::Client& client, std::vector<Region> regions,
                                    const std::function<void()>& allocate, Seconds limit) {
  RoomRequest room(client, {os::random_id(), std::move(regions)}, limit);
  room.ask();
  room.allocate(allocate);
  return room.take_lease();
}

void make_room_on(detail::Client& client, Backend& device, std::uint64_t bytes) {
  bytes = std::min(bytes, max_memory_bytes);
  const Region wanted{os::random_id(), device.device().kind, device.uuid(), bytes, bytes};
  const auto is_free = [&] { return device.memory().free_bytes().value_or(bytes) >= bytes; };
  if (!is_free()) {
    finish_releases(os::Deadline(1s));
    wait_for_freeing(client);
  }
  // Others allocate meanwhile.
  for (int tries = 0; tries < 3; ++tries) {
    RoomRequest room(client, {os::random_id(), {wanted}, Purpose::framework});
    room.measure_devices();
    room.ask();
    if (os::poll_until(os::Deadline(200ms), is_free)) return;
  }
  fail<OutOfMemory>("{} does not stay free on {}; `tensorshm top` shows what the store has there",
                    format_bytes(bytes), to_string(device.device()));
}

}  // namespace tensorshm
