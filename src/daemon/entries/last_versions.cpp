#include "daemon/entries/last_versions.hpp"

#include <algorithm>

#include "core/hash.hpp"
#include "daemon/entries/records.hpp"

namespace tensorshm::daemon {
namespace {

constexpr std::size_t names_with_records = 2048;
// The names that must be exact fill half of the room, so no bucket gets too many of them: that
// would be nine standard deviations from the mean.
constexpr std::uint64_t bucket_count = 1021;
constexpr std::size_t names_in_a_bucket = 192;

using BucketName = RemovedNamesRecord::Name;

std::string bucket_of(std::uint64_t hash) { return std::to_string(hash % bucket_count); }

}  // namespace

void LastVersions::restore() {
  state_.for_each<LastVersionRecord>([this](const auto& name, auto /*saved*/, const auto& /*fds*/) {
    if (!is_entry_(name)) note_removal(name);
  });
}

std::uint64_t LastVersions::of(const std::string& name) const {
  if (const auto own = state_.find<LastVersionRecord>(name)) return own->version;
  const std::uint64_t hash = stable_hash(name);
  const auto bucket = state_.find<RemovedNamesRecord>(bucket_of(hash));
  if (!bucket) return 0;
  const auto found = std::ranges::find(bucket->names, hash, &BucketName::hash);
  return found != bucket->names.end() ? found->last_version : bucket->floor;
}

void LastVersions::note_version(const std::string& name, std::uint64_t version) {
  state_.put(name, LastVersionRecord{version});
}

void LastVersions::note_removal(const std::string& name) {
  if (is_removed_.contains(name)) return;
  is_removed_.insert(removed_.emplace_back(name));
  if (removed_.size() <= names_with_records) return;
  if (!is_entry_(removed_.front())) move_to_bucket(removed_.front());
  is_removed_.erase(removed_.front());
  removed_.pop_front();
}

void LastVersions::move_to_bucket(const std::string& name) {
  BucketName moved{stable_hash(name), of(name)};
  const std::string number = bucket_of(moved.hash);
  auto bucket = state_.find<RemovedNamesRecord>(number).value_or(RemovedNamesRecord{});
  std::vector<BucketName>& names = bucket.names;
  if (const auto old = std::ranges::find(names, moved.hash, &BucketName::hash);
      old != names.end()) {
    moved.last_version = std::max(moved.last_version, old->last_version);
    names.erase(old);
  }
  if (names.size() >= names_in_a_bucket) {
    bucket.floor = std::max(bucket.floor, names.front().last_version);
    names.erase(names.begin());
  }
  names.push_back(moved);
  state_.put(number, bucket);
  state_.erase<LastVersionRecord>(name);
}

}  // namespace tensorshm::daemon
