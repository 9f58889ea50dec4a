#include "store/entry.hpp"

#include "backend/devices.hpp"
#include "core/text.hpp"
#include "memory/shared_table.hpp"
#include "tiers/wake.hpp"

namespace tensorshm {

namespace {

std::shared_ptr<MappedVersion> map(const Fetched& fetched, const std::filesystem::path& directory,
                                   std::string_view name, Access access) {
  auto version = MappedVersion::make(directory, name, fetched.manifest(), access == Access::write);
  const ManifestSummary& summary = version->manifest.summary;
  if (access == Access::write && !summary.writable) {
    fail<PermissionDenied>("it is read-only; its publisher must pass writable=True");
  }
  std::size_t lease_count = fetched.descriptors().size();
  for (const std::span<const os::Fd> own : fetched.segments(summary)) {
    const Region& region = summary.regions[version->mappings.size()];
    version->add(Mapping::open(backend_for(region), region, own, access));
    lease_count -= own.size();
  }
  MappedVersion::hold(version, fetched.descriptors().first(lease_count));
  return version;
}

}  // namespace

Entry open_entry(Fetched fetched, const std::shared_ptr<detail::Client>& client,
                 std::string_view name, Access access) {
  using Table = SharedTable<std::pair<Id, Access>, MappedVersion>;
  std::shared_ptr<MappedVersion> version;
  const auto map_for_all = [&] {
    version = map(fetched, client->directory(), name, access);
    // A write to copy-on-write pages must not reach whoever opens the version next.
    const bool is_private = access == Access::copy_on_write &&
                            std::ranges::any_of(version->mappings, &Mapping::has_host_memory);
    return is_private ? nullptr : version;
  };
  in_context([&] { return "cannot open " + quote(name); },
             [&] {
               Table& table = os::process_wide<Table>();
               if (auto common = table.find_or_make({fetched.current().id, access}, map_for_all))
                 version = std::move(common);
             });
  return detail::Origin::make_entry(std::make_shared<detail::Hold>(std::move(version)),
                                    {client, std::string(name), fetched.current()});
}

const std::string& Entry::name() const noexcept { return origin_->name; }

std::uint64_t Entry::version() const noexcept { return origin_->current.version; }

bool Entry::stale() const { return origin_->is_stale(); }

std::shared_ptr<detail::Client> detail::Origin::open_client() const {
  if (!client->closed()) return client;
  return std::make_shared<Client>(ConnectOptions{client->directory(), false});
}

bool detail::Origin::is_stale() const {
  try {
    return open_client()->call(protocol::Stat{name}).body.id != current.id;
  } catch (const NotFound&) {
    return true;  // The daemon is gone, and the name with it.
  }
}

Entry open_where_it_is(const Store& store, std::string_view name) {
  const std::shared_ptr<detail::Client>& client = detail::Client::of(store);
  return open_entry(fetch_existing(*client, name, forever), client, name, Access::read);
}

std::pair<Entry, Provenance> get_with_provenance(const Store& store, std::string_view name,
                                                 Access access) {
  const std::shared_ptr<detail::Client> client = detail::Client::of(store);
  Fetched fetched = fetch_in_place(*client, name, Seconds::zero(), forever);
  Provenance provenance = provenance_of(fetched.lease());
  return {open_entry(std::move(fetched), client, name, access), std::move(provenance)};
}

}  // namespace tensorshm
