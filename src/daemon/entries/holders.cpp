#include "daemon/entries/holders.hpp"

#include "daemon/entries/records.hpp"
#include "protocol/tier_messages.hpp"

namespace tensorshm::daemon {

Holders::Holders(ReplicatedState& state) : state_(state) {
  state.for_each<LeaseHolderRecord>(
      [this](const auto& number, const auto& saved, const auto& /*fds*/) {
        inherited_.push_back(add({std::stoull(number), convert<protocol::HolderRecord>(saved)}));
      });
}

Holders::Ref Holders::add(const Holder& holder) {
  Ref added(new Holder(holder), [this](const Holder* gone) {
    state_.erase<LeaseHolderRecord>(std::to_string(gone->lease_number));
    by_number_.erase(gone->lease_number);
    delete gone;
  });
  by_number_[holder.lease_number] = added;
  return added;
}

Holders::Ref Holders::of(const Peer& peer) {
  const std::uint64_t number = protocol::lease_number_of(peer.process);
  if (const auto known = by_number_.find(number); known != by_number_.end())
    return known->second.lock();
  state_.put(std::to_string(number), convert<LeaseHolderRecord>(peer.shown));
  return add({number, peer.shown});
}

Holders::Ref Holders::behind(std::uint64_t lease_number) {
  const auto known = by_number_.find(lease_number);
  return known != by_number_.end() ? known->second.lock() : add({lease_number, {0, "unknown"}});
}

}  // namespace tensorshm::daemon
