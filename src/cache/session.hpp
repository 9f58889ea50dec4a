#pragma once

#include <atomic>
#include <condition_variable>
#include <map>

#include "cache/member.hpp"
#include "cache/rows.hpp"

namespace tensorshm::cache {
class Session;
}

namespace tensorshm::detail {

struct TransferState {
  /// A GPU, and the id of one of its streams.
  using Queue = std::optional<std::pair<Backend*, std::uint64_t>>;

  /// Throws DeviceError if its GPU has failed.
  bool is_done() const;

  std::weak_ptr<cache::Session> session;
  cache::Held held;
  std::optional<Event> mark;  ///< It tells of a fault, after which no flag is set.
  Queue queue;                ///< Once it is queued. Under the session's lock.
  std::atomic<bool> is_released{false};
  os::ForkStamp stamp;
};

}  // namespace tensorshm::detail

namespace tensorshm::cache {

/// One put or get, checked.
struct Request {
  Direction direction;
  StreamRef stream;
  Keys keys;
  const Rows& rows;
  std::shared_ptr<void> owner;  ///< Kept until the copy has run.
};

/// A member with its transfers. The flag that ends a transfer makes its blocks visible by itself,
/// and a thread, which keeps the session alive meanwhile, then lets go of what it held.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(const Store& store, const std::string& name, const CacheOptions& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const protocol::CacheIndex& index() const { return member_.memory->index(); }
  Backend& device() const { return member_.memory->device(); }

  std::size_t match(Keys keys) const { return blocks_.match(keys); }
  std::shared_ptr<detail::TransferState> start(const Request& request);
  void clear();

  /// Lets go of what finished transfers held.
  void release_finished();
  /// Its thread ends with the last transfer.
  void stop();
  /// The same, and it waits for those that are queued by now, unless their GPU has failed.
  void close();

 private:
  using State = detail::TransferState;
  using Lock = std::unique_lock<std::mutex>;

  Taking begin(const Request& request, const State::Queue& queue,
               const std::shared_ptr<State>& state);
  void copy(const Request& request, const Rows::Arena& arena, Taking taking, Held& held);
  void set_flag(StreamRef stream, Backend* gpu, protocol::Ticket ticket) const;
  void abandon(StreamRef stream, Backend* gpu, const State& state) noexcept;
  void note_activity(protocol::CacheActivity activity) const;
  void release_finished(const Lock& lock);
  void watch();

  Member member_;
  Blocks blocks_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::map<std::uint32_t, std::shared_ptr<State>> pending_;  // By flag.
  bool is_watched_ = false;
  bool is_stopped_ = false;
};

}  // namespace tensorshm::cache
