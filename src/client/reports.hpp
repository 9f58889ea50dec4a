#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "client/client.hpp"
#include "core/limits.hpp"
#include "protocol/cache_messages.hpp"

namespace tensorshm {

template <class Report>
std::optional<Report> report_in(std::optional<Report> reply) {
  return reply;
}
inline auto report_in(protocol::NextCache::Reply reply) { return std::move(reply.report); }

/// The channels, the groups or the caches, by name. `Next` is a request such as NextChannel.
template <class Next>
auto list_reports(detail::Client& client, std::string_view prefix) {
  std::vector<typename decltype(report_in(typename Next::Reply{}))::value_type> reports;
  if (prefix.size() > max_name_bytes) return reports;
  Next request{std::string(prefix)};
  while (auto report = report_in(client.call(request).body)) {
    request.after = report->name;
    reports.push_back(std::move(*report));
  }
  return reports;
}

}  // namespace tensorshm
