#pragma once

#include "cli/terminal/output.hpp"
#include "protocol/cache_messages.hpp"

namespace tensorshm::cli {

/// None from a daemon that is too old to have any.
std::vector<protocol::CacheReport> list_caches(detail::Client& client, std::string_view prefix);

Json cache_as_json(const protocol::CacheReport& cache);

/// With a header.
std::vector<Row> caches_as_rows(const std::vector<protocol::CacheReport>& caches);

}  // namespace tensorshm::cli
