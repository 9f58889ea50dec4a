#include <utility>

#include "c/arguments.hpp"
#include "c/call.hpp"
#include "c/handles.hpp"

namespace tensorshm::c {
namespace {

SenderOptions to_sender_options(const tshm_sender_options* options) {
  const tshm_sender_options given = read_options(options, TSHM_BROADCAST | TSHM_TRANSIENT);
  SenderOptions converted{.device = to_optional_device(given.device),
                          .transient = (given.flags & TSHM_TRANSIENT) != 0};
  if ((given.flags & TSHM_BROADCAST) != 0) converted.mode = ChannelMode::broadcast;
  if (given.capacity_bytes != 0) converted.capacity_bytes = given.capacity_bytes;
  if (!std::in_range<std::uint32_t>(given.depth)) {
    fail<InvalidArgument>("a depth of {} is too large", given.depth);
  }
  if (given.depth != 0) converted.depth = static_cast<std::uint32_t>(given.depth);
  return converted;
}

SendOptions to_send_options(const tshm_send_options* options, double timeout) {
  const tshm_send_options given = read_options(options, 0);
  return {to_pairs(given.metadata, given.metadata_count), to_timeout(timeout)};
}

ReceiverOptions to_receiver_options(const tshm_receiver_options* options) {
  const tshm_receiver_options given = read_options(options, TSHM_STRICT);
  ReceiverOptions converted{.strict = (given.flags & TSHM_STRICT) != 0};
  if (given.keep_last != 0) converted.keep_last = given.keep_last;
  if (given.senders != 0) converted.senders = given.senders;
  return converted;
}

}  // namespace
}  // namespace tensorshm::c

using namespace tensorshm;
using namespace tensorshm::c;

tshm_status tshm_open_sender(tshm_store* store, const char* name,
                             const tshm_sender_options* options, tshm_sender** sender) {
  return call(__func__, [&] {
    auto& result = cleared(sender, "sender");
    result =
        add_handle(Sender(*find<Store>(store), non_null(name, "name"), to_sender_options(options)));
  });
}

tshm_status tshm_send(tshm_sender* sender, void* stream, const tshm_named_tensor* tensors,
                      size_t count, double timeout, const tshm_send_options* options) {
  return call(__func__, [&] {
    find<Sender>(sender)->send({stream}, to_named_views(tensors, count),
                               to_send_options(options, timeout));
  });
}

tshm_status tshm_reserve(tshm_sender* sender, void* stream, const tshm_named_tensor* specs,
                         size_t count, double timeout, const tshm_send_options* options,
                         tshm_reservation** reservation) {
  return call(__func__, [&] {
    auto& result = cleared(reservation, "reservation");
    const NamedSpecs named = to_named_specs(specs, count);
    const std::optional<Device> wanted = device_of_specs(specs, count);
    Reservation made =
        find<Sender>(sender)->reserve({stream}, named, to_send_options(options, timeout));
    check_placement(made, wanted, "the sender's options");
    result = add_handle(std::move(made));
  });
}

tshm_status tshm_commit_reservation(tshm_reservation* reservation) {
  return call(__func__, [&] { find<Reservation>(reservation)->commit(); });
}

tshm_status tshm_wait_for_receivers(tshm_sender* sender, uint32_t count, double timeout) {
  return call(__func__,
              [&] { find<Sender>(sender)->wait_for_receivers(count, to_timeout(timeout)); });
}

tshm_status tshm_open_receiver(tshm_store* store, const char* name,
                               const tshm_receiver_options* options, tshm_receiver** receiver) {
  return call(__func__, [&] {
    auto& result = cleared(receiver, "receiver");
    result = add_handle(
        Receiver(*find<Store>(store), non_null(name, "name"), to_receiver_options(options)));
  });
}

tshm_status tshm_recv(tshm_receiver* receiver, void* stream, double timeout,
                      tshm_message** message) {
  const tshm_status status = call(__func__, [&] {
    auto& result = cleared(message, "message");
    std::optional<Message> next = find<Receiver>(receiver)->next({stream}, to_timeout(timeout));
    if (next) result = add_handle(std::move(*next));
  });
  if (status != TSHM_OK || *message != nullptr) return status;
  return report(__func__, TSHM_END_OF_CHANNEL, "the senders have closed, and no message is left");
}

tshm_status tshm_fileno(tshm_receiver* receiver, int* descriptor) {
  return call(__func__, [&] {
    *non_null(descriptor, "descriptor") = -1;
    *descriptor = find<Receiver>(receiver)->fileno();
  });
}

tshm_status tshm_sequence(tshm_message* message, uint64_t* sequence, uint64_t* dropped) {
  return call(__func__, [&] {
    const std::shared_ptr<Message> found = find<Message>(message);
    give(sequence, found->sequence());
    give(dropped, found->dropped());
  });
}
