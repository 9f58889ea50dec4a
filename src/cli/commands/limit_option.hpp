#pragma once

#include <string>

#include "daemon/memory/account.hpp"

namespace tensorshm::cli {

/// As in Kubernetes: G and GB are powers of ten, Gi and GiB powers of two. Throws InvalidArgument.
std::uint64_t parse_size(const std::string& text);

/// Throws InvalidArgument unless `text` has the form DEVICE=SIZE.
void check_limit(const std::string& text);

/// Another process looks a numbered GPU up, since the daemon loads no driver.
daemon::Limit resolve_limit(const std::string& text);

}  // namespace tensorshm::cli
