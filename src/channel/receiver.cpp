#include "channel/receiver.hpp"

#include "core/limits.hpp"
#include "core/text.hpp"

namespace tensorshm::detail {
namespace {

std::shared_ptr<channel::Member> join_to_receive(const Store& store, std::string_view name,
                                                 const ReceiverOptions& options) {
  check_name(name);
  if (options.keep_last == 0U) fail<InvalidArgument>("keep_last must be 1 or more, or left unset");
  if (options.strict) Client::of(store)->require(protocol::strict_feature);
  return std::make_shared<channel::Member>(
      store, protocol::Join{.name = std::string(name),
                            .role = options.keep_last ? protocol::Role::lossy_receiver
                                                      : protocol::Role::receiver,
                            .keep_last = options.keep_last.value_or(0)});
}

/// The member leaves when the opener and every ring have let go of this.
std::shared_ptr<void> stay_of(const std::shared_ptr<channel::Member>& member) {
  return {member.get(), [member](void* /*same*/) { member->leave(protocol::Presence::left); }};
}

}  // namespace

ReceiverCore::ReceiverCore(const Store& store, std::string_view name,
                           const ReceiverOptions& options)
    : options_(options),
      member_(join_to_receive(store, name, options)),
      opener_(member_, stay_of(member_), options.copy_on_write),
      inbox_(member_->control(), member_->tail()) {
  take_census();
  opener_.open_first(census_.rings);
  collect_rings();
}

void ReceiverCore::check_open() const {
  if (closed_) fail<Closed>("this receiver of channel {} is closed", quote(member_->name()));
  member_->check_not_removed();
}

void ReceiverCore::take_census() {
  const protocol::ChannelControl& control = member_->control();
  changes_seen_ = control.changes.load();
  // In this order, every sender that counts as ended has had all its rings counted.
  census_ = {.joined = control.senders_joined.load()};
  control.for_each_member([&](const protocol::MemberState& who) {
    census_.active += who.role == protocol::Role::sender && who.is_active() ? 1 : 0;
  });
  census_.lost = control.lost_sender.load();
  if (options_.strict) census_.failed = control.failed_sender.load();
  census_.rings = control.rings_added.load();
  inbox_.refresh();
}

void ReceiverCore::refresh() {
  if (member_->control().changes.load() != changes_seen_) take_census();
  if (!lacks_rings()) return;
  collect_rings();
  if (!opening_error_ && !member_->is_orphaned()) opener_.request(census_.rings);
}

void ReceiverCore::collect_rings() {
  channel::RingOpener::Opened opened = opener_.collect();
  for (std::shared_ptr<channel::MappedRing>& mapped : opened.rings) {
    const protocol::MemberId sender = mapped->info().sender;
    inbox_.add(sender, {std::move(mapped), options_.keep_last.value_or(0)});
  }
  rings_seen_ = opened.last;
  // The daemon's end is told only when the rings that are open have nothing to deliver.
  if (opened.error && !member_->is_orphaned()) opening_error_ = opened.error;
}

os::Progress ReceiverCore::Prospect::progress() const {
  if (kind == Kind::pending) return os::Progress::pending;
  return kind == Kind::nothing ? os::Progress::idle : os::Progress::done;
}

ReceiverCore::Prospect ReceiverCore::survey() {
  using enum Prospect::Kind;
  const auto found = inbox_.look();
  if (found.dropped_a_ring) member_->poke();
  if (census_.failed != failure_reported_ && !lacks_rings() && !inbox_.has(census_.failed)) {
    return {sender_failed};
  }
  if (found.source != nullptr) return {message, found.source};
  if (found.has_pending) return {pending};
  const bool is_orphaned = member_->is_orphaned();
  // The last sender may have closed since, and that is an orderly end.
  if (is_orphaned && inbox_.empty()) take_census();
  const Prospect waiting{is_orphaned ? daemon_lost : nothing};
  if (lacks_rings()) return waiting;
  if (!inbox_.empty()) return {nothing};
  if (census_.active != 0) return waiting;
  if (census_.lost != 0) {
    const bool is_told = census_.lost == loss_reported_ || census_.lost == failure_reported_;
    return is_told ? waiting : Prospect{sender_lost};
  }
  return census_.joined >= options_.senders ? Prospect{ended} : waiting;
}

os::Progress ReceiverCore::attempt(std::optional<StreamRef> stream, channel::TimeLimit* limit,
                                   Outcome& outcome) {
  Lock lock(mutex_);
  check_open();
  refresh();
  if (lacks_rings() && limit != nullptr) {
    const std::uint64_t up_to = census_.rings;
    lock.unlock();
    opener_.await(up_to, limit->for_daemon());
    lock.lock();
    check_open();
    collect_rings();
  }
  if (opening_error_) std::rethrow_exception(std::exchange(opening_error_, nullptr));
  const Prospect prospect = take(lock, stream, outcome);
  outcome.ended = prospect.kind == Prospect::Kind::ended;
  if (prospect.kind == Prospect::Kind::sender_lost) loss_reported_ = census_.lost;
  if (prospect.kind == Prospect::Kind::sender_failed) failure_reported_ = census_.failed;
  if (readable_) update_readable();
  throw_if_lost(prospect.kind);
  return prospect.progress();
}

ReceiverCore::Prospect ReceiverCore::take(Lock& lock, std::optional<StreamRef> stream,
                                          Outcome& outcome) {
  for (;;) {
    const Prospect prospect = survey();
    if (prospect.receive_ring == nullptr) return prospect;
    const std::shared_ptr<channel::MappedRing>& mapped = prospect.receive_ring->mapped();
    // Whatever can fail comes before the message is taken.
    auto use = stream ? channel::StreamUse::of(mapped->backend(), *stream) : std::nullopt;
    if (use && !mapped->is_attached(*use->gpu)) {
      const std::shared_ptr<channel::MappedRing> kept = mapped;
      lock.unlock();
      kept->attach(*use->gpu);
      lock.lock();
      check_open();
      continue;
    }
    std::shared_ptr<channel::Delivery> delivery = prospect.receive_ring->take();
    if (!delivery) continue;
    if (use) delivery->add_use(std::move(*use));
    outcome.message.emplace(Message(std::move(delivery)));
    // If that was an ended sender's last, its memory need not wait for another call.
    if (prospect.receive_ring->reader().sender_has_ended()) survey();
    return {Prospect::Kind::message};
  }
}

void ReceiverCore::throw_if_lost(Prospect::Kind kind) const {
  if (kind == Prospect::Kind::sender_lost) {
    fail<PeerLost>(
        "the last sender of channel {} died without closing, and every whole message has been "
        "received; a new sender may join",
        quote(member_->name()));
  }
  if (kind == Prospect::Kind::sender_failed) {
    fail<PeerLost>(
        "a sender of channel {} died or was ended by an exception, so messages may be missing; see "
        "that process's output",
        quote(member_->name()));
  }
  if (kind == Prospect::Kind::daemon_lost) member_->throw_orphaned("sender");
}

ReceiverCore::Outcome ReceiverCore::receive(std::optional<StreamRef> stream, Seconds timeout) {
  member_->check_own_process();
  channel::TimeLimit limit(timeout);
  Outcome outcome;
  const auto look = [&] { return attempt(stream, &limit, outcome); };
  if (look() != os::Progress::done) {
    os::wait_at(member_->control().arrivals, limit.deadline(), look,
                [this] { member_->look_for_deaths(); });
  }
  return outcome;
}

ReceiverCore::Outcome ReceiverCore::receive_now(std::optional<StreamRef> stream) {
  member_->check_own_process();
  Outcome outcome;
  if (attempt(stream, nullptr, outcome) != os::Progress::done && member_->look_for_deaths()) {
    attempt(stream, nullptr, outcome);
  }
  return outcome;
}

bool ReceiverCore::expects_a_ring() {
  member_->check_own_process();
  const std::lock_guard lock(mutex_);
  check_open();
  refresh();
  if (readable_ && lacks_rings()) update_readable();
  return lacks_rings() && opener_.is_advancing();
}

Device ReceiverCore::device_of(const Message& message) {
  return static_cast<channel::Delivery&>(message.contents()).device();
}

void ReceiverCore::use_on(const Message& message, StreamRef stream, std::shared_ptr<void> owner) {
  static_cast<channel::Delivery&>(message.contents()).use_on(stream, std::move(owner));
}

void ReceiverCore::throw_timeout(Seconds timeout) {
  const std::lock_guard lock(mutex_);
  const char* reason =
      lacks_rings() ? "the daemon has not handed over a sender's memory; see whether its process "
                      "is stopped"
      : census_.active == 0 ? "no sender is connected"
      : survey().kind == Prospect::Kind::pending
          ? "a sender's stream has yet to finish one"
          : "its senders are connected, and have sent no more";
  fail<Timeout>("no message came on channel {} within {} s: {}", quote(member_->name()),
                timeout.count(), reason);
}

void ReceiverCore::throw_ended() const {
  fail<Closed>("channel {} has ended: its senders have closed, and no message is left",
               quote(member_->name()));
}

void ReceiverCore::close() noexcept {
  if (inherited()) return;
  Lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  member_->control().set_presence(member_->member_id(), protocol::Presence::closed);
  member_->poke();
  member_->end_calls();
  inbox_.clear();
  opener_.stop();
  if (!event_) return;
  show({Prospect::Kind::message});
  watch_again_.notify_one();
  lock.unlock();
  watcher_.join();
  lock.lock();
  event_ = {};
  readable_ = false;
}

}  // namespace tensorshm::detail
