#pragma once

#include <optional>
#include <string>

#include "core/id.hpp"
#include "memory/mapping.hpp"
#include "tensorshm/store.hpp"

namespace tensorshm {

/// Where another process finds bytes that this one has mapped from a published version.
struct Reference {
  std::string directory;
  std::string name;
  Id id{};
  bool writable = false;
  std::uint32_t region = 0;
  std::uint64_t offset = 0;
  /// This process may have written to copy-on-write pages there.
  bool may_differ = false;

  /// Fills in the last three. False if no mapping has all of `bytes`.
  bool locate(std::span<const std::shared_ptr<Mapping>> mappings, std::span<const std::byte> bytes);
};

/// Looks in this process's entries and followers, and not in those that it has inherited.
TENSORSHM_API std::optional<Reference> find_reference(std::span<const std::byte> bytes);
std::optional<Reference> find_in_followers(std::span<const std::byte> bytes);

/// That very version, if it has the name or somebody holds it. A daemon of the first release has
/// only current ones.
TENSORSHM_API std::optional<Entry> open_held(const Store& store, std::string_view name,
                                             const Id& id, Access access);

/// New descriptors, which the caller must close, that keep the version whatever becomes of its
/// name. None where open_held() gives nothing.
TENSORSHM_API std::vector<int> copy_descriptors(const Store& store, std::string_view name,
                                                const Id& id);

/// Opens what copy_descriptors() gave, in any process, and leaves them open. The entry's version
/// number is 0.
TENSORSHM_API Entry open_descriptors(const std::filesystem::path& directory, std::string_view name,
                                     const Id& id, std::span<const int> descriptors, Access access);

/// What a Reference stands for, as uint8. Throws InvalidArgument if it lies outside the entry.
TENSORSHM_API Tensor bytes_at(const Entry& entry, std::uint32_t region, std::uint64_t offset,
                              std::uint64_t nbytes);

}  // namespace tensorshm
