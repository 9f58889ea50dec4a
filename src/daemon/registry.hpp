#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/fail.hpp"
#include "core/id.hpp"
#include "core/text.hpp"

// What the registries of channels and of groups share. `what` is "channel" or "group".

namespace tensorshm::daemon {

inline void check_layout(std::string_view what, std::uint32_t theirs, std::uint32_t ours) {
  if (theirs == ours) return;
  fail<Unsupported>(
      "the client has {} layout {} and the daemon has layout {}; use one release of tensorshm for "
      "both",
      what, theirs, ours);
}

template <class T>
T& find_named(std::map<std::string, T>& all, std::string_view what, const std::string& name,
              const Id& id) {
  const auto found = all.find(name);
  if (found == all.end() || found->second.id() != id) {
    fail<NotFound>("the daemon does not know {} {}", what, quote(name));
  }
  return found->second;
}

/// `settle(name)` gives null for one that has ended, and may erase it.
template <class T, class Next, class Settle>
typename Next::Reply next_report(const std::map<std::string, T>& all, const Next& request,
                                 const Settle& settle) {
  for (std::string after = request.after;;) {
    const auto next =
        after < request.prefix ? all.lower_bound(request.prefix) : all.upper_bound(after);
    if (next == all.end() || !next->first.starts_with(request.prefix)) return std::nullopt;
    after = next->first;
    if (const T* found = settle(after)) return found->report();
  }
}

}  // namespace tensorshm::daemon
