#include "client/provenance.hpp"

#include <unistd.h>

#include "core/fail.hpp"
#include "os/host_memory.hpp"
#include "os/memfd.hpp"

namespace tensorshm {
namespace {

constexpr std::string_view marked_label = "tensorshm-manifest:";

}  // namespace

os::Fd seal_manifest(const Manifest& manifest, std::string_view mark) {
  const std::string label =
      mark.empty() ? "tensorshm-manifest" : fmt::format("{}{}", marked_label, mark);
  const std::string encoded = manifest.encode();
  os::check_host_room(std::max<std::size_t>(encoded.size(), ::getpagesize()));
  return os::make_sealed_memfd(label.c_str(), encoded);
}

Provenance provenance_of(const os::Fd& manifest) {
  const std::string label = os::memfd_label(manifest);
  if (!label.starts_with(marked_label) || !os::is_sealed(manifest)) return {};
  return {label.substr(marked_label.size()), os::is_this_users(manifest)};
}

}  // namespace tensorshm
