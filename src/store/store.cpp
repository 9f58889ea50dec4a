#include "tensorshm/store.hpp"

#include <array>

#include "backend/devices.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "os/process.hpp"
#include "store/entry.hpp"
#include "store/listing.hpp"
#include "tiers/registration.hpp"
#include "tiers/room.hpp"
#include "tiers/wake.hpp"

namespace tensorshm {
namespace {

protocol::Current current_of(detail::Client& client, std::string_view name,
                             Seconds timeout = forever) {
  return client.call(protocol::Stat{std::string(name)}, {}, timeout).body;
}

/// True if the caller is to make the entry; false if it has changed meanwhile.
bool wait_for_claim(detail::Client& client, std::string_view name, std::uint64_t seen_version,
                    const os::LivenessPipe& liveness_pipe, const os::Deadline& deadline) {
  protocol::Claim request{std::string(name), os::random_id(), seen_version};
  const std::array fds{liveness_pipe.watched.get()};
  // The first try does not wait, so that even a time-out of zero lets a lone caller make the entry.
  auto verdict = client.call(request, fds, deadline.left()).body;
  if (verdict == protocol::Verdict::taken) {
    request.waits = true;
    const auto response = client.try_call(request, fds, deadline);
    if (!response)
      fail<Timeout>("another caller is still making {}, or has claimed it; wait longer",
                    quote(name));
    verdict = response->body;
  }
  return verdict == protocol::Verdict::granted;
}

/// How `found` differs from `wanted`, in words; empty if it does not.
std::string disagreement(const Metadata& found, const Metadata& wanted) {
  for (const auto& [key, value] : wanted) {
    const auto match = found.find(key);
    if (match != found.end() && match->second == value) continue;
    return fmt::format("its metadata has {} for {}, not {}",
                       match == found.end() ? "nothing" : quote(match->second), quote(key),
                       quote(value));
  }
  return {};
}

}  // namespace

Store Store::connect(const ConnectOptions& options) {
  auto client = std::make_shared<detail::Client>(options);
  client->warm_up();
  return Store(std::move(client));
}

Entry Store::get(std::string_view name, const GetOptions& options) const {
  return open_entry(fetch_in_place(*client_, name, options.timeout), client_, name, options.access);
}

Entry Store::get_or_create(std::string_view name,
                           const std::function<void(const PutOptions&)>& make,
                           const GetOrCreateOptions& options) const {
  constexpr int most_makes = 16;
  const os::Deadline deadline(options.timeout);
  // The default is for another caller's `make`, which ends. Another's hold need not.
  const os::Deadline for_room(options.timeout == forever ? Seconds::zero() : options.timeout);
  check_metadata(options.metadata);
  std::optional<os::LivenessPipe>
      claim;  // Held until the new version is open, so nobody replaces it.
  for (int makes = 0;;) {
    std::uint64_t seen_version = 0;
    std::optional<Fetched> fetched = fetch(*client_, name, deadline.left());
    if (fetched && fetched->current().must_ask() &&
        disagreement(fetched->metadata(), options.metadata).empty()) {
      fetched = put_in_place(*client_, name, std::move(*fetched), for_room);
    }
    if (fetched) {
      const std::string difference = disagreement(fetched->metadata(), options.metadata);
      if (difference.empty()) return open_entry(std::move(*fetched), client_, name, options.access);
      if (!options.replace) {
        fail<Conflict>("{} is not what was asked for: {}; pass replace=True to make it anew",
                       quote(name), difference);
      }
      // A plain put may come in between, but hardly each time.
      if (makes >= most_makes) {
        fail<Conflict>(
            "{} was made anew {} times, and {}; `make` must publish with the options "
            "that it is given, and nobody else may",
            quote(name), makes, difference);
      }
      seen_version = std::exchange(fetched, {})->version();
    }
    claim.emplace();
    if (!wait_for_claim(*client_, name, seen_version, *claim, deadline)) continue;
    const protocol::Current before = current_of(*client_, name, deadline.left());
    if (before.version != seen_version) continue;
    try {
      const WaitForRoom patience(for_room);
      make({.device = options.device,
            .metadata = options.metadata,
            .writable = options.access == Access::write,
            .transient = options.transient,
            .if_version = seen_version,
            .evictable = options.evictable});
    } catch (const Conflict&) {
      if (current_of(*client_, name) == before) throw;
      continue;  // A plain put or remove came in between.
    }
    if (current_of(*client_, name) == before) {
      fail<NotFound>("`make` returned, but {} is as it was; it must publish it", quote(name));
    }
    ++makes;
  }
}

Claim Store::claim(std::string_view name, Seconds timeout) const {
  check_name(name);
  const os::Deadline deadline(timeout);
  auto pipe = std::make_shared<os::LivenessPipe>();
  // The daemon turns a claimant away whenever the name's version has changed.
  const auto version = [&] { return current_of(*client_, name, deadline.left()).version; };
  while (!wait_for_claim(*client_, name, version(), *pipe, deadline)) {
    *pipe = {};
  }
  return Claim(std::move(pipe));
}

bool Store::make_room(Device device, std::uint64_t nbytes) const {
  try {
    make_room_on(*client_, backend_for(device), nbytes);
    return true;
  } catch (const OutOfMemory&) {
    return false;
  }
}

bool Store::contains(std::string_view name) const {
  check_name(name);
  return current_of(*client_, name).kind != protocol::NameKind::absent;
}

void Store::remove(std::string_view name, const RemoveOptions& options) const {
  check_name(name);
  const os::Deadline deadline(options.wait);
  const protocol::Remove request{Identity::current().next_request(), std::string(name),
                                 options.if_version};
  if (options.wait == Seconds::zero()) {
    client_->call(request);
    return end_stale_registrations();
  }
  std::optional<Response<protocol::Remove>> removed;
  while (!removed) {
    try {
      removed = client_->call(request, {}, deadline.left());
    } catch (const Timeout&) {
      // A daemon that answers this is freeing the memory, and applies the request only once.
      current_of(*client_, name, Seconds::zero());
    }
  }
  wait_for_holders(*this, name, removed->body.version, deadline, options.wait);
}

const std::filesystem::path& Store::directory() const noexcept { return client_->directory(); }

void Store::close() const noexcept { client_->close(); }

}  // namespace tensorshm
