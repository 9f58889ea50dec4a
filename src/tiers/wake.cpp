#include "tiers/wake.hpp"

#include "core/text.hpp"
#include "os/process.hpp"
#include "tiers/version_copy.hpp"

namespace tensorshm {
namespace {

using Answer = Response<protocol::Reserve>;

/// Sets `found` unless the name is absent. False if it changed during the copy.
bool try_to_wake(detail::Client& client, std::string_view name, std::optional<Fetched>& found) {
  const Id id = os::random_id();
  RoomRequest room(client, {id, {}, protocol::Reserve::Purpose::wake, std::string(name)});
  std::optional<VersionCopy> copy;
  const auto is_to_copy = [&](Answer answer) {
    if (answer.body.found.version == 0) return false;
    Fetched given(answer.body.found, std::move(answer.fds));
    if (answer.body.step == protocol::Reserve::Step::open) {
      found = std::move(given);
      return false;
    }
    copy.emplace(client, name, std::move(given), id, std::move(answer.body.regions));
    return true;
  };
  if (!is_to_copy(room.ask())) return true;
  const auto allocate = [&] {
    try {
      copy.value().allocate();
    } catch (const OutOfMemory&) {
      copy.reset();  // Nobody may hold a writable entry that is to be woken.
      throw;
    }
  };
  room.allocate(allocate, is_to_copy);
  if (!copy) return true;
  found = copy->finish(protocol::Placing::keeps_spare, true);
  return found.has_value();
}

}  // namespace

std::optional<Fetched> put_in_place(detail::Client& client, std::string_view name, Fetched fetched,
                                    const os::Deadline& deadline) {
  std::optional<Fetched> found = std::move(fetched);
  if (!found->current().must_ask()) return found;
  found.reset();
  // A process that seems to hold an entry is let past those who wait.
  finish_releases(os::Deadline(std::chrono::seconds(1)));
  const WaitForRoom patience(deadline);
  in_context([&] { return "cannot bring back " + quote(name); },
             [&] {
               for (int tries = 0; tries < 16; ++tries) {
                 if (try_to_wake(client, name, found)) return;
               }
               fail<Conflict>("it keeps being replaced, or opened for writing; try again");
             });
  return found;
}

Fetched fetch_in_place(detail::Client& client, std::string_view name, Seconds timeout,
                       Seconds patience) {
  const os::Deadline deadline(timeout);
  for (;;) {
    Fetched fetched = timeout == Seconds::zero() ? fetch_existing(client, name, patience)
                                                 : fetch_or_wait(client, name, timeout);
    if (auto placed = put_in_place(client, name, std::move(fetched), deadline))
      return std::move(*placed);
    timeout = deadline.left();
  }
}

}  // namespace tensorshm
