#include "store/reference.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <ranges>

#include "core/text.hpp"
#include "os/process.hpp"
#include "os/system_error.hpp"
#include "store/entry.hpp"

namespace tensorshm {
namespace {

/// Versions that borrow their memory share regions, and each one's lease protects its own tensors.
bool has_tensor_at(const Manifest& manifest, const Reference& at) {
  for (std::size_t i = 0; i < manifest.size(); ++i) {
    if (manifest.row(i).region == at.region && manifest.row(i).offset == at.offset) return true;
  }
  return false;
}

std::optional<Fetched> fetch_held(detail::Client& client, std::string_view name, const Id& id) {
  try {
    auto [reply, fds] = client.call(protocol::GetHeld{std::string(name), id});
    if (reply.found.version == 0) return std::nullopt;
    return Fetched(reply.found, std::move(fds));
  } catch (const Unsupported&) {
    std::optional<Fetched> current = fetch(client, name, forever);
    return current && current->current().id == id ? std::move(current) : std::nullopt;
  }
}

}  // namespace

bool Reference::locate(std::span<const std::shared_ptr<Mapping>> mappings,
                       std::span<const std::byte> bytes) {
  for (region = 0; region < mappings.size(); ++region) {
    const Range range = mappings[region]->range();
    offset = reinterpret_cast<std::uintptr_t>(bytes.data()) -
             reinterpret_cast<std::uintptr_t>(range.data());
    if (offset >= range.size() || bytes.size() > range.size() - offset) continue;
    may_differ = !writable && mappings[region]->has_host_memory() &&
                 os::has_private_pages(bytes).value_or(true);
    return true;
  }
  return false;
}

std::optional<Reference> find_reference(std::span<const std::byte> bytes) {
  if (bytes.empty()) return std::nullopt;
  // The latest is the likeliest to have its name still.
  for (const auto versions = held_versions_near(bytes.data());
       const auto& version : std::views::reverse(versions)) {
    const Manifest& manifest = version->manifest;
    Reference found{version->directory, version->name, manifest.summary.id, version->writable};
    if (found.locate(version->mappings, bytes) &&
        (manifest.summary.has_own_memory() || has_tensor_at(manifest, found))) {
      return found;
    }
  }
  return find_in_followers(bytes);
}

std::vector<int> copy_descriptors(const Store& store, std::string_view name, const Id& id) {
  const std::optional<Fetched> fetched = fetch_held(*detail::Client::of(store), name, id);
  std::vector<int> copies;
  if (!fetched) return copies;
  for (const os::Fd& fd : fetched->descriptors()) {
    if (copies.emplace_back(::fcntl(fd.get(), F_DUPFD_CLOEXEC, 0)) >= 0) continue;
    const int error = errno;
    std::ranges::for_each(copies, ::close);
    os::throw_errno("copy a descriptor", error);
  }
  return copies;
}

std::optional<Entry> open_held(const Store& store, std::string_view name, const Id& id,
                               Access access) {
  const std::shared_ptr<detail::Client>& client = detail::Client::of(store);
  std::optional<Fetched> fetched = fetch_held(*client, name, id);
  if (!fetched) return std::nullopt;
  return open_entry(std::move(*fetched), client, name, access);
}

Entry open_descriptors(const std::filesystem::path& directory, std::string_view name, const Id& id,
                       std::span<const int> descriptors, Access access) {
  std::vector<os::Fd> fds;
  for (const int fd : descriptors)
    fds.push_back(os::checked_fd(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "copy a descriptor"));
  const auto client = std::make_shared<detail::Client>(ConnectOptions{directory, false});
  return open_entry({{.id = id}, std::move(fds)}, client, name, access);
}

Tensor bytes_at(const Entry& entry, std::uint32_t region, std::uint64_t offset,
                std::uint64_t nbytes) {
  detail::Contents& contents = detail::Origin::contents_of(entry);
  const std::vector<Region>& regions = contents.manifest().summary.regions;
  if (region >= regions.size() || offset > regions[region].bytes ||
      nbytes > regions[region].bytes - offset) {
    fail<InvalidArgument>("a reference lies outside {}", quote(entry.name()));
  }
  const detail::Contents::Location location = contents.locate(region);
  return adopt(
      {location.base + offset, {static_cast<std::int64_t>(nbytes)}, DType::uint8, location.device},
      std::make_shared<Entry>(entry), location.owner->writable());
}

}  // namespace tensorshm
