#pragma once

#include <list>
#include <queue>
#include <unordered_map>
#include <utility>
#include <vector>

#include "channel/reader.hpp"

namespace tensorshm::channel {

/// Finds the oldest message in a receiver's rings without looking at them all. A `Source` is a ring
/// that has a `reader()`. It never waits. Not thread-safe.
///
/// Each sender has a lane, which is in one of three places. A watched lane is looked at each time.
/// A queued one had a message that was not the oldest, and waits for that message's turn. A parked
/// one had nothing, and waits for a hint or for its sender's end.
template <class Source>
class Inbox {
 public:
  struct Found {
    Source* source = nullptr;  ///< Its reader has just found the oldest message.
    bool has_pending = false;
    bool dropped_a_ring = false;
  };

  /// `tail` is null if the channel has none.
  Inbox(const protocol::ChannelControl& control, const protocol::ChannelTail* tail)
      : control_(control), tail_(tail), next_hint_(tail != nullptr ? tail->hints_given() : 0) {}

  bool empty() const { return lanes_.empty(); }
  /// Whether a look has yet to find all of the sender's rings finished.
  bool has(protocol::MemberId sender) const { return lanes_.contains(sender); }

  /// A sender's rings must come oldest first.
  void add(protocol::MemberId sender, Source source) {
    const auto [at, is_new] = lanes_.try_emplace(sender, Lane{sender, ++rings_added_});
    at->second.rings.push_back(std::move(source));
    is_new ? watched_.push_back(&at->second) : unpark(protocol::member_index(sender));
  }

  /// Call it after the control block has changed.
  void refresh() {
    has_lossless_ = control_.has_lossless_receiver();
    if (tail_ != nullptr && protocol::ChannelTail::is_crowded(control_)) {
      parked_.resize(protocol::max_members);
    }
    for (std::uint32_t index = 0; index < parked_.size(); ++index) {
      const Parked& parked = parked_[index];
      if (parked.lane != nullptr && !control_.state_of(parked.sender).is_active()) unpark(index);
    }
  }

  Found look() {
    if (!parked_.empty()) follow_hints();
    Search search;
    watched_.swap(looked_at_);
    watched_.clear();
    for (Lane* lane : looked_at_) examine(*lane, search);
    // A queued lane's message may have gone to another receiver, and its next one is younger.
    while (!queued_.empty() && (search.best == nullptr || queued_.top().age < search.best->age())) {
      Lane& lane = *queued_.top().lane;
      queued_.pop();
      examine(lane, search);
    }
    if (search.best != nullptr) watched_.push_back(search.best);
    return search.found;
  }

  void clear() {
    watched_.clear();
    queued_ = {};
    parked_.clear();
    lanes_.clear();
  }

 private:
  using Look = RingReader::Look;
  /// When a message was sent, and for ties the number of its lane. Less is older.
  using Age = std::pair<std::int64_t, std::uint64_t>;

  struct Lane {
    protocol::MemberId sender = 0;
    std::uint64_t number = 0;
    std::list<Source> rings{};
    std::int64_t sent_at = 0;

    Age age() const { return {sent_at, number}; }
  };
  struct Queued {
    Age age;
    Lane* lane = nullptr;

    bool operator<(const Queued& other) const { return other.age < age; }
  };
  struct Parked {
    protocol::MemberId sender = 0;
    Lane* lane = nullptr;
  };
  struct Search {
    Lane* best = nullptr;
    Found found;
  };

  void unpark(std::uint32_t index) {
    if (index >= parked_.size() || parked_[index].lane == nullptr) return;
    watched_.push_back(std::exchange(parked_[index].lane, nullptr));
  }

  void follow_hints() {
    if (tail_->read_hints(next_hint_, [this](std::uint32_t index) { unpark(index); })) return;
    for (std::uint32_t index = 0; index < parked_.size(); ++index) unpark(index);
  }

  /// Puts a lane that is in none of the three places into one, or makes it the best.
  void examine(Lane& lane, Search& search) {
    bool may_park = !parked_.empty();
    // A sender adds its next ring before it retires the last, and sends nothing in between.
    for (auto at = lane.rings.begin(); at != lane.rings.end();) {
      RingReader& reader = at->reader();
      reader.refresh(has_lossless_);
      const Look look = reader.look();
      if (look == Look::message) return compete(lane, *at, reader.sent_at(), search);
      if (look == Look::pending) {
        search.found.has_pending = true;
        return watched_.push_back(&lane);
      }
      may_park = may_park && reader.sender_gives_hints();
      search.found.dropped_a_ring |= look == Look::finished;
      at = look == Look::finished ? lane.rings.erase(at) : std::next(at);
    }
    const protocol::MemberId sender = lane.sender;
    if (lane.rings.empty()) {
      lanes_.erase(sender);
    } else if (may_park && parked_[protocol::member_index(sender)].lane == nullptr) {
      parked_[protocol::member_index(sender)] = {sender, &lane};
    } else {
      watched_.push_back(&lane);
    }
  }

  void compete(Lane& lane, Source& source, std::int64_t sent_at, Search& search) {
    lane.sent_at = sent_at;
    Lane* loser = &lane;
    if (search.best == nullptr || lane.age() < search.best->age()) {
      std::swap(loser, search.best);
      search.found.source = &source;
    }
    if (loser != nullptr) queued_.push({loser->age(), loser});
  }

  const protocol::ChannelControl& control_;
  const protocol::ChannelTail* tail_;
  std::uint64_t next_hint_;
  std::uint64_t rings_added_ = 0;
  bool has_lossless_ = false;
  std::unordered_map<protocol::MemberId, Lane> lanes_;
  std::vector<Lane*> watched_;
  std::vector<Lane*> looked_at_;  // Kept for its capacity.
  std::priority_queue<Queued> queued_;
  std::vector<Parked> parked_;  // By member slot. Empty until the channel is crowded.
};

}  // namespace tensorshm::channel
