#pragma once

#include "client/fetched.hpp"

namespace tensorshm {

/// `fetched`, or if that is evicted, the entry back on its GPU. It first lets those go who have
/// been waiting for that GPU. Nothing if the name has gone meanwhile.
///
/// Throws OutOfMemory if others hold the GPU's memory past the deadline.
std::optional<Fetched> put_in_place(detail::Client& client, std::string_view name, Fetched fetched,
                                    const os::Deadline& deadline);

/// The same after fetch_or_wait(), within one `timeout`. With no wait, `patience` is for the
/// daemon's answer.
Fetched fetch_in_place(detail::Client& client, std::string_view name, Seconds timeout,
                       Seconds patience = Seconds::zero());

}  // namespace tensorshm
