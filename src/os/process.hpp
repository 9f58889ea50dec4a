#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "core/id.hpp"

namespace tensorshm::os {

Id random_id();

/// The start of this process's command line, safe to print.
std::string command_line();

/// How many processors this process may run on.
unsigned processor_count();

/// Whether a page of a copy-on-write mapping has been written to, if that can be found out.
std::optional<bool> has_private_pages(std::span<const std::byte> range);

/// Starts a thread that takes no signals, so that they keep reaching the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace tensorshm::os
