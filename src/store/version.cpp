#include "store/version.hpp"

#include <algorithm>
#include <map>
#include <mutex>

namespace tensorshm {
namespace {

/// By the starts of their mappings, which are either the same or apart.
class HeldVersions {
 public:
  void add(const std::shared_ptr<MappedVersion>& version) {
    const std::lock_guard lock(mutex_);
    if (by_start_.size() >= prune_at_) {
      std::erase_if(by_start_, [](const auto& item) { return item.second.expired(); });
      prune_at_ = 2 * by_start_.size() + 16;
    }
    for (const auto& mapping : version->mappings)
      by_start_.emplace(mapping->range().data(), version);
  }

  std::vector<std::shared_ptr<MappedVersion>> near(const void* address) {
    std::vector<std::shared_ptr<MappedVersion>> found;
    const std::lock_guard lock(mutex_);
    const void* start = nullptr;
    for (auto at = by_start_.upper_bound(address); at != by_start_.begin();) {
      if (--at; !found.empty() && at->first != start) break;
      start = at->first;
      if (auto version = at->second.lock()) {
        found.push_back(std::move(version));
      } else {
        at = by_start_.erase(at);
      }
    }
    std::ranges::reverse(found);
    return found;
  }

 private:
  std::mutex mutex_;
  std::multimap<const void*, std::weak_ptr<MappedVersion>> by_start_;
  std::size_t prune_at_ = 0;
};

}  // namespace

std::shared_ptr<MappedVersion> MappedVersion::make(const std::filesystem::path& directory,
                                                   std::string_view name, Manifest manifest,
                                                   bool writable) {
  auto version = released_after_work(std::make_unique<MappedVersion>());
  version->directory = directory;
  version->name = name;
  version->manifest = std::move(manifest);
  version->writable = writable;
  return version;
}

void MappedVersion::add(std::shared_ptr<Mapping> mapping) {
  if (mapping->has_gpu_memory()) usage.gpus.push_back(&mapping->backend());
  mappings.push_back(std::move(mapping));
}

void MappedVersion::hold(const std::shared_ptr<MappedVersion>& version,
                         std::span<const os::Fd> leases) {
  for (const os::Fd& lease : leases) version->leases.emplace_back(lease);
  if (std::ranges::none_of(version->mappings, &Mapping::has_host_memory)) {
    for (os::MappedFile& lease : version->leases) lease.keep_from_children();
  }
  os::process_wide<HeldVersions>().add(version);
}

detail::Contents::Location detail::Hold::locate(std::uint32_t region) {
  const Mapping& mapping = *version_.mappings[region];
  return {this, mapping.range().data(), mapping.backend().device(), mapping.present()};
}

std::vector<std::shared_ptr<MappedVersion>> held_versions_near(const void* address) {
  return os::process_wide<HeldVersions>().near(address);
}

}  // namespace tensorshm
