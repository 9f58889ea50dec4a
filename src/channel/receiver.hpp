#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "channel/inbox.hpp"
#include "channel/receive_ring.hpp"
#include "channel/ring_opener.hpp"
#include "channel/time_limit.hpp"
#include "tensorshm/channel.hpp"

namespace tensorshm::detail {

/// Thread-safe. Its lock is never held during a wait.
class TENSORSHM_API ReceiverCore {
 public:
  struct Outcome {
    std::optional<Message> message;
    bool ended = false;  ///< With neither, the time ran out.
  };

  ReceiverCore(const Store& store, std::string_view name, const ReceiverOptions& options);
  static ReceiverCore& of(const Receiver& receiver) { return *receiver.core_; }

  /// With no stream, the caller must name one with use_on() before any work uses the message.
  Outcome receive(std::optional<StreamRef> stream, Seconds timeout);
  /// The same for an event loop: it waits for nothing, and goes by the rings that are open.
  Outcome receive_now(std::optional<StreamRef> stream);
  /// Whether a new ring is about to be open, which may have the oldest message. It does not wait.
  bool expects_a_ring();

  static Device device_of(const Message& message);
  /// `owner` is kept for as long as the stream is needed.
  static void use_on(const Message& message, StreamRef stream, std::shared_ptr<void> owner);

  [[noreturn]] void throw_timeout(Seconds timeout);
  [[noreturn]] void throw_ended() const;

  int fileno();
  void close() noexcept;
  bool inherited() const { return member_->inherited(); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// The channel's senders, when the control block last changed.
  struct Census {
    std::uint64_t joined = 0;
    std::uint64_t active = 0;
    protocol::MemberId lost = 0;
    protocol::MemberId failed = 0;  ///< Zero unless the receiver is strict.
    std::uint64_t rings = 0;
  };

  /// What a call would find.
  struct Prospect {
    enum class Kind : std::uint8_t {
      message,
      pending,
      nothing,
      ended,
      sender_lost,
      sender_failed,
      daemon_lost
    };
    Kind kind = Kind::nothing;
    channel::ReceiveRing* receive_ring = nullptr;

    os::Progress progress() const;
  };

  void check_open() const;
  void take_census();
  void refresh();
  void collect_rings();
  bool lacks_rings() const { return rings_seen_ < census_.rings; }
  Prospect survey();
  /// With no `limit`, it does not wait for new rings.
  os::Progress attempt(std::optional<StreamRef> stream, channel::TimeLimit* limit,
                       Outcome& outcome);
  Prospect take(Lock& lock, std::optional<StreamRef> stream, Outcome& outcome);
  void throw_if_lost(Prospect::Kind kind) const;

  // In readiness.cpp.
  void watch();
  os::Progress update_readable();
  void show(const Prospect& prospect);

  ReceiverOptions options_;
  std::shared_ptr<channel::Member> member_;
  channel::RingOpener opener_;
  std::mutex mutex_;
  channel::Inbox<channel::ReceiveRing> inbox_;
  std::uint64_t rings_seen_ = 0;
  std::exception_ptr opening_error_;  // The next call throws it, and the one after tries again.
  std::optional<std::uint32_t> changes_seen_;
  Census census_;
  protocol::MemberId loss_reported_ = 0;
  protocol::MemberId failure_reported_ = 0;
  bool closed_ = false;

  os::Fd event_;
  bool readable_ = false;
  bool has_news_ = false;
  std::condition_variable watch_again_;
  std::thread watcher_;
};

}  // namespace tensorshm::detail
