#include "channel/message_buffer.hpp"

namespace tensorshm::channel {
namespace {

void set_from_host(const MappedRing& ring, protocol::Flag& flag, protocol::Generation generation) {
  flag.announce(generation);
  ring.space_bell().ring();
}

/// A flag that frees space, and what is needed to set it after its message has gone.
struct LateFlag {
  std::shared_ptr<MappedRing> ring;
  StreamSet streams;
  protocol::Flag* flag;
  protocol::Generation generation;

  bool try_to_set_from_streams() const {
    try {
      return streams.try_flag(*flag, generation);
    } catch (const Error&) {
      return false;
    }
  }
};

/// Runs `then(flag)` on the releasing thread, once `gpus` have done all that is queued by now.
template <class Then>
void later(std::vector<Backend*> gpus, LateFlag flag, Then then) {
  release_after_work(std::move(gpus), {},
                     {nullptr, [flag = std::move(flag), then](void* /*nothing*/) { then(flag); }});
}

void set_after_whole_gpus(const LateFlag& flag) {
  later(flag.streams.gpus(), flag,
        [](const LateFlag& it) { set_from_host(*it.ring, *it.flag, it.generation); });
}

}  // namespace

detail::Contents::Location MessageBuffer::locate(std::uint32_t /*region*/) {
  return {this, data_, device(), ring_->data().present()};
}

void MessageBuffer::use_on(StreamRef stream, std::shared_ptr<void> owner) {
  ring_->member().check_own_process();
  std::optional<StreamUse> use = StreamUse::of(ring_->backend(), stream);
  if (!use) return;
  use->owner = std::move(owner);
  add_use(std::move(*use));
}

void MessageBuffer::add_use(StreamUse use) {
  ring_->attach(*use.gpu);
  const std::shared_ptr<void> kept = use.owner;  // Letting go of it may run any code.
  const std::lock_guard lock(mutex_);
  streams_.add(std::move(use));
}

void MessageBuffer::note_foreign(StreamRef stream) {
  const std::lock_guard lock(mutex_);
  streams_.note_foreign(stream);
}

bool MessageBuffer::try_flag(protocol::Flag& flag, protocol::Generation generation) {
  const std::lock_guard lock(mutex_);
  return streams_.try_flag(flag, generation);
}

void MessageBuffer::flag_eventually(protocol::Flag& flag,
                                    protocol::Generation generation) noexcept {
  std::unique_lock lock(mutex_);
  if (streams_.empty()) return set_from_host(*ring_, flag, generation);
  const LateFlag late{ring_, std::exchange(streams_, {}), &flag, generation};
  lock.unlock();
  if (const auto permit = try_to_use_driver()) {
    if (late.try_to_set_from_streams()) return;
  } else if (late.streams.lasts()) {
    // A whole GPU is being waited for. Asking for that again, for each message, would never end.
    return later({}, late, [](const LateFlag& it) {
      if (!it.try_to_set_from_streams()) set_after_whole_gpus(it);
    });
  }
  set_after_whole_gpus(late);
}

}  // namespace tensorshm::channel
