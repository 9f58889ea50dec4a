#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "tensorshm/store.hpp"

namespace tensorshm {

enum class ChannelMode : std::uint8_t {
  queue,      ///< Each message goes to one receiver, which may write to it.
  broadcast,  ///< To every receiver that was connected when it was sent, read-only.
};

struct SenderOptions {
  /// Unset lets the first message that has a tensor decide.
  std::optional<Device> device{};
  /// How many bytes and messages this sender may have in flight before it waits.
  std::uint64_t capacity_bytes = std::uint64_t{256} << 20;
  std::uint32_t depth = 32;
  ChannelMode mode = ChannelMode::queue;
  /// Once this sender has ended, its messages are kept only for receivers that were connected.
  bool transient = false;
};

struct SendOptions {
  Metadata metadata{};
  /// How long to wait for space. If that needs the daemon, it gets at least a second.
  Seconds timeout = forever;
};

inline namespace v2 {  // See options.hpp.

struct ReceiverOptions {
  /// Sees only the newest so many of each sender's messages, and its backlog holds nobody up.
  std::optional<std::uint64_t> keep_last{};
  /// The channel ends once this many senders have joined, and all have closed.
  std::uint64_t senders = 1;
  /// For code that may write to a broadcast by accident, as Access::copy_on_write.
  bool copy_on_write = false;
  /// Throws PeerLost when any sender dies, or is destroyed by an exception, once that sender's
  /// whole messages have been received. With a daemon of the first release, joining throws
  /// Unsupported.
  bool strict = false;
};

}  // namespace v2

namespace detail {
class SenderCore;
class ReceiverCore;
}  // namespace detail

namespace channel {
class Reserved;
}

/// Space for one message, to write in place on the stream that reserved it. Its content starts out
/// undefined. Destroying it and its tensors uncommitted cancels it.
class TENSORSHM_API Reservation : public TensorMap {
 public:
  /// Sends the message once the stream has done the work queued by now, without waiting for that.
  /// Returns its sequence. The tensors are the receivers' from here on. Throws Closed the second
  /// time. If the sender has moved to new memory meanwhile, it waits, and copies as send() does.
  std::uint64_t commit();
  /// Gives the space back, unless it was committed.
  void cancel() noexcept;

 private:
  friend class detail::SenderCore;
  friend class channel::Reserved;
  explicit Reservation(std::shared_ptr<detail::Contents> contents)
      : TensorMap(std::move(contents)) {}
};

/// A received message, whose bytes are ready on every stream. Its space returns to the sender when
/// it and its tensors are destroyed, and its streams have done the work queued by then. Those
/// streams must live that long.
class TENSORSHM_API Message : public TensorMap {
 public:
  /// Counts each sender's messages from 0.
  std::uint64_t sequence() const noexcept;
  /// How many of that sender's messages a `keep_last` receiver missed just before this one.
  std::uint64_t dropped() const noexcept;
  /// Says that work on `stream` uses the message too.
  void record_stream(StreamRef stream) const;

 private:
  friend class detail::ReceiverCore;
  explicit Message(std::shared_ptr<detail::Contents> contents) : TensorMap(std::move(contents)) {}
};

/// One sender of a channel. Thread-safe. Copies share it, and the last one closes it, as a normal
/// exit does. It outlives its Store, and throws Closed in a forked child.
class TENSORSHM_API Sender {
 public:
  /// Throws Conflict if the name is an entry's, or other senders have another mode.
  Sender(const Store& store, std::string_view name, const SenderOptions& options = {});

  /// Queues a copy of `tensors` on `stream`, and returns the message's sequence. Tensors on the
  /// sender's GPU must stay as they are until the stream gets there; others are copied at once.
  ///
  /// The message arrives after all earlier work on `stream`, so an empty one is a fence. For a
  /// sender on the host, the default stream is that of the thread's current context, if any. Throws
  /// InvalidArgument if it could never fit; Timeout, naming who has the space; and PeerLost if it
  /// needs a new receiver or new memory and the daemon has ended. Of several threads, the one that
  /// has waited longest gets space first.
  std::uint64_t send(StreamRef stream, const NamedViews& tensors,
                     const SendOptions& options = {}) const;

  /// The same with no copy.
  Reservation reserve(StreamRef stream, const NamedSpecs& specs,
                      const SendOptions& options = {}) const;

  /// Waits until `count` receivers are connected, each of which then gets every later message of a
  /// broadcast. Throws Timeout, and PeerLost if no receiver can come because the daemon has ended.
  void wait_for_receivers(std::uint32_t count, Seconds timeout = forever) const;

  /// Waits until its streams have finished what was sent, but not for receivers.
  void close() const;

 private:
  friend class detail::SenderCore;
  std::shared_ptr<detail::SenderCore> core_;
};

/// One receiver of a channel. It is shared and closed as a Sender is.
class TENSORSHM_API Receiver {
 public:
  Receiver(const Store& store, std::string_view name, const ReceiverOptions& options = {});

  /// The next message, to be used on `stream`; nothing once the channel has ended. Throws Timeout;
  /// PeerLost, once, if the last sender died, and also if no sender can come because the daemon has
  /// ended; and Closed if the name was removed. The daemon gets at least a second to hand over a
  /// new sender's memory.
  std::optional<Message> next(StreamRef stream, Seconds timeout = forever) const;

  /// The same, but throws Closed once the channel has ended.
  Message recv(StreamRef stream, Seconds timeout = forever) const;

  /// A descriptor to poll, which is readable while recv() would not wait. The receiver owns it.
  int fileno() const;

  /// Messages that were received stay valid. Waits in progress throw Closed.
  void close() const noexcept;

 private:
  friend class detail::ReceiverCore;
  std::shared_ptr<detail::ReceiverCore> core_;
};

}  // namespace tensorshm
