#pragma once

#include <string>

#include "daemon/memory/account.hpp"

namespace tensorshm::cli {

/// Throws InvalidArgument unless `text` has the form DEVICE=SIZE.
void check_limit(const std::string& text);

/// Another process looks a numbered GPU up, since the daemon loads no driver.
daemon::Limit resolve_limit(const std::string& text);

}  // namespace tensorshm::cli
