#pragma once

#include <string>
#include <string_view>

#include "core/manifest.hpp"
#include "os/fd.hpp"

namespace tensorshm {

/// What the kernel says of a version's manifest. Metadata cannot forge it, so nothing that copies
/// an entry, in any release, passes it on by accident.
struct Provenance {
  /// A copy is this user's, and must not vouch for what another has marked.
  std::string mark_for_copy() const { return is_this_users ? mark : ""; }

  /// Part of the memfd's name, which its creator chose and nobody can change. Often empty.
  std::string mark;
  bool is_this_users = false;
};

os::Fd seal_manifest(const Manifest& manifest, std::string_view mark = {});
Provenance provenance_of(const os::Fd& manifest);

}  // namespace tensorshm
