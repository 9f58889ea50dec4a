#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/contents.hpp"
#include "memory/mapping.hpp"
#include "memory/usage.hpp"
#include "os/memfd.hpp"

namespace tensorshm {

/// A version, or a draft of one, as it is mapped in this process. All who open it the same way
/// share one, unless that way is copy-on-write on the host.
struct MappedVersion {
  static std::shared_ptr<MappedVersion> make(const std::filesystem::path& directory,
                                             std::string_view name, Manifest manifest,
                                             bool writable);

  void add(std::shared_ptr<Mapping> mapping);
  /// Keeps leases until the memory is unmapped, and lets held_versions_near() find `version`. Call
  /// it once the mappings are there.
  static void hold(const std::shared_ptr<MappedVersion>& version, std::span<const os::Fd> leases);

  std::string directory;  ///< The store's.
  std::string name;
  Manifest manifest;
  /// On its own manifest, and on those of the entries that it is a slice of. They outlive the
  /// mappings.
  std::vector<os::MappedFile> leases;
  os::MappedFile reservation;                      ///< Until it is published.
  std::vector<std::shared_ptr<Mapping>> mappings;  ///< One for each region.
  std::atomic<bool> writable{false};
  Usage usage;
};

/// Of the published versions that this process has mapped, those that may have `address`. The
/// oldest is first.
std::vector<std::shared_ptr<MappedVersion>> held_versions_near(const void* address);

namespace detail {

/// One user's share of a MappedVersion: what an entry, a draft and their tensors keep alive.
class Hold final : public StreamUser, public Contents {
 public:
  explicit Hold(const std::shared_ptr<MappedVersion>& version)
      : StreamUser({version, &version->usage}), version_(*version) {}

  const Manifest& manifest() const noexcept override { return version_.manifest; }
  Location locate(std::uint32_t region) override;
  bool writable() const noexcept override { return version_.writable; }

 private:
  MappedVersion& version_;
};

}  // namespace detail

}  // namespace tensorshm
