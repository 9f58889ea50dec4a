#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "channel/message_buffer.hpp"
#include "channel/plan.hpp"
#include "channel/send_ring.hpp"
#include "channel/time_limit.hpp"
#include "channel/turns.hpp"

namespace tensorshm::channel {

/// What a Reservation holds.
class Reserved final : public MessageBuffer {
 public:
  Reserved(std::shared_ptr<detail::SenderCore> sender, std::shared_ptr<SendRing> send_ring,
           const RingWriter::Allocation& allocation, const std::shared_ptr<const Plan>& plan);
  ~Reserved() override { cancel(); }

  bool writable() const noexcept override { return true; }
  std::byte* data() const { return data_; }
  void describe(const Plan& plan, const SendOptions& options, std::string_view encoded_metadata);
  TENSORSHM_API static void also_on(Reservation& reservation, StreamRef stream,
                                    std::shared_ptr<void> owner);
  /// The metadata must be no larger than what the message was reserved with.
  TENSORSHM_API static void relabel(Reservation& reservation, const Metadata& metadata);

  std::uint64_t commit();
  void cancel() noexcept;

 private:
  protocol::Flag& ready_flag() const { return ring_->ring().slot(allocation_.slot).ready; }
  std::uint64_t send_again();

  std::shared_ptr<detail::SenderCore> sender_;
  std::shared_ptr<SendRing> send_ring_;
  RingWriter::Allocation allocation_;
  protocol::Ring::Envelope envelope_;
  Seconds timeout_{};
  std::atomic<bool> settled_{false};
};

}  // namespace tensorshm::channel

namespace tensorshm::detail {

/// Thread-safe. Its lock is never held during a wait.
class TENSORSHM_API SenderCore : public std::enable_shared_from_this<SenderCore> {
 public:
  SenderCore(const Store& store, std::string_view name, const SenderOptions& options);
  static SenderCore& of(const Sender& sender) { return *sender.core_; }

  /// The sender's device. If it has none yet, `wanted` becomes it, or else the default.
  Backend& decide_device(std::optional<Device> wanted);

  /// `owner` is kept until the tensors have been copied. The message also comes after `fence`,
  /// which the copy need not wait for. With `room` for these tensors, it waits for no space.
  std::uint64_t send(StreamRef stream, const NamedViews& tensors, const SendOptions& options,
                     const std::shared_ptr<void>& owner = nullptr,
                     std::optional<StreamRef> fence = {},
                     std::shared_ptr<channel::Reserved> room = nullptr);
  /// The part of send() that waits, and that any thread can do. Unless it `may_wait`, it gives null
  /// in place of waiting for space or for the daemon.
  std::shared_ptr<channel::Reserved> room_for(const NamedViews& tensors, const SendOptions& options,
                                              bool may_wait);
  Reservation reserve(StreamRef stream, const NamedSpecs& specs, const SendOptions& options);
  /// `stream_owner` is kept for as long as the stream is needed.
  Reservation reserve(StreamRef stream, const std::shared_ptr<const channel::Plan>& plan,
                      const SendOptions& options, std::shared_ptr<void> stream_owner = nullptr);
  void wait_for_receivers(std::uint32_t count, Seconds timeout);
  /// Has close() tell strict receivers that the sender did not finish its work.
  void note_failure() { has_failed_ = true; }
  void close();

  /// For Reserved. Nothing if the ring has been retired meanwhile.
  std::optional<std::uint64_t> publish(channel::SendRing& send_ring,
                                       const channel::RingWriter::Allocation& allocation,
                                       const protocol::Ring::Envelope& envelope);
  void abandon(channel::SendRing& send_ring, const channel::RingWriter::Allocation& allocation);

  const channel::Member& member() const { return *member_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// One call's search for space.
  struct Request {
    channel::RingWriter::Needs needs;
    channel::TimeLimit limit;
    channel::Turns::Ticket ticket = channel::Turns::no_ticket;
    bool is_held_back = false;
    std::optional<os::Clock::time_point> fragmented_since{};
    /// What it has found.
    std::shared_ptr<channel::SendRing> send_ring{};
    channel::RingWriter::Allocation allocation{};
  };

  void check_open() const;
  void check_fits(const channel::Plan& plan, std::size_t metadata_bytes) const;
  std::optional<channel::StreamUse> resolve_stream(StreamRef stream) const;
  std::shared_ptr<channel::Reserved> make_room(const std::shared_ptr<const channel::Plan>& plan,
                                               const SendOptions& options, bool may_wait = true);
  /// It also decides the sender's device.
  std::shared_ptr<const channel::Plan> plan_to_send(const NamedViews& tensors);
  template <class... Given>
  std::shared_ptr<const channel::Plan> plan_for(const Given&... given);

  // In find_space.cpp.
  void find_space(Request& request);
  bool find_space_now(Request& request);
  bool wait_for_space(Request& request);
  os::Progress try_allocate(Request& request, bool patient);
  /// Nothing if it is time for a new ring.
  std::optional<os::Progress> try_current_ring(Request& request, bool patient);
  void await_replacement(Lock& lock, channel::TimeLimit& limit);
  /// False if the old ring was used meanwhile, and so stays.
  bool replace_ring(Lock& lock, channel::TimeLimit& limit);

  SenderOptions options_;
  std::shared_ptr<channel::Member> member_;
  std::atomic<Backend*> device_{nullptr};
  std::atomic<bool> closed_{false};
  std::atomic<bool> has_failed_{false};
  std::atomic<bool> is_replacing_ring_{false};  // Set only under the lock.
  std::mutex mutex_;
  std::shared_ptr<channel::SendRing> send_ring_;
  std::uint64_t next_sequence_ = 0;  // For the next ring.
  channel::Turns turns_;
  std::shared_ptr<const channel::Plan> last_plan_;
};

}  // namespace tensorshm::detail
