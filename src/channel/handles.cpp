// The public handles, and what closes them when the user does not.

#include <exception>

#include "channel/receiver.hpp"
#include "channel/sender.hpp"
#include "os/exit.hpp"

namespace tensorshm {

Sender::Sender(const Store& store, std::string_view name, const SenderOptions& options) {
  const auto core = std::make_shared<detail::SenderCore>(store, name, options);
  // Reservations keep the core, but only handles keep it open.
  core_ = {core.get(), [kept = core, thrown = std::uncaught_exceptions()](auto* /*same*/) mutable {
             if (std::uncaught_exceptions() > thrown) kept->note_failure();
             os::close_quietly(*std::exchange(kept, nullptr));
           }};
  os::ClosedAtExit<detail::SenderCore>::add(core, false);
}

std::uint64_t Sender::send(StreamRef stream, const NamedViews& tensors,
                           const SendOptions& options) const {
  return core_->send(stream, tensors, options);
}

Reservation Sender::reserve(StreamRef stream, const NamedSpecs& specs,
                            const SendOptions& options) const {
  return core_->reserve(stream, specs, options);
}

void Sender::wait_for_receivers(std::uint32_t count, Seconds timeout) const {
  core_->wait_for_receivers(count, timeout);
}

void Sender::close() const { core_->close(); }

Receiver::Receiver(const Store& store, std::string_view name, const ReceiverOptions& options)
    : core_(new detail::ReceiverCore(store, name, options), [](detail::ReceiverCore* core) {
        if (core->inherited()) return;  // Its thread did not come along.
        core->close();
        delete core;
      }) {}

std::optional<Message> Receiver::next(StreamRef stream, Seconds timeout) const {
  detail::ReceiverCore::Outcome outcome = core_->receive(stream, timeout);
  if (!outcome.message && !outcome.ended) core_->throw_timeout(timeout);
  return std::move(outcome.message);
}

Message Receiver::recv(StreamRef stream, Seconds timeout) const {
  std::optional<Message> message = next(stream, timeout);
  if (!message) core_->throw_ended();
  return std::move(*message);
}

int Receiver::fileno() const { return core_->fileno(); }

void Receiver::close() const noexcept { core_->close(); }

}  // namespace tensorshm
