#include "daemon/failover/replicated_state.hpp"

namespace tensorshm::daemon {

std::vector<Record> ReplicatedState::apply(const Changes& changes, Records& records) {
  std::vector<Record> displaced;
  for (const auto& [key, record] : changes) {
    if (auto old = records.extract(key)) displaced.push_back(std::move(old.mapped()));
    if (record) records.emplace(key, *record);
  }
  return displaced;
}

const Record* ReplicatedState::find_record(const std::string& key) const {
  if (const auto changed = pending_.find(key); changed != pending_.end())
    return changed->second ? &*changed->second : nullptr;
  const auto found = records_.find(key);
  return found != records_.end() ? &found->second : nullptr;
}

void ReplicatedState::erase_all() {
  pending_.clear();
  for (const auto& [key, record] : records_) pending_[key] = std::nullopt;
}

void ReplicatedState::commit(Wait wait) {
  if (pending_.empty() && wait == Wait::no) return;
  const Changes changes = std::exchange(pending_, {});
  const std::vector<Record> displaced = apply(changes, records_);
  if (mirror_) mirror_(changes, displaced, wait);
}

}  // namespace tensorshm::daemon
