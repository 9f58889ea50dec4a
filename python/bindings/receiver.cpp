#include "channel/receiver.hpp"

#include "channel_end.hpp"
#include "message.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;
using detail::ReceiverCore;

class ReceiverEnd : public ChannelEnd<Receiver> {
 public:
  ReceiverEnd(const Store& store, nb::handle name, const ReceiverOptions& options, nb::handle type,
              nb::handle framework, nb::handle stream_in_use)
      : ChannelEnd(store, name, options),
        message_type_(nb::borrow(type)),
        framework_(nb::borrow(framework)),
        stream_in_use_(nb::borrow(stream_in_use)) {}

  /// A message; or, with none, whether the channel has ended.
  nb::object receive(nb::handle timeout, nb::handle stream) const {
    const Seconds limit = to_seconds(timeout);
    return deliver(stream, [&](auto named) { return core().receive(named, limit); });
  }

  nb::object receive_now(nb::handle stream) const {
    return deliver(stream, [&](auto named) { return core().receive_now(named); });
  }

  nb::object recv(nb::handle timeout, nb::handle stream) const {
    nb::object found = receive(timeout, stream);
    if (PyBool_Check(found.ptr())) raise_for(found.is(nb::handle(Py_True)), timeout);
    return found;
  }

  void raise_for(bool ended, nb::handle timeout) const {
    const Seconds limit = to_seconds(timeout);
    const Unlocked unlocked;
    ended ? core().throw_ended() : core().throw_timeout(limit);
  }

  ReceiverCore& core() const { return ReceiverCore::of(end()); }

 private:
  template <class Receive>
  nb::object deliver(nb::handle stream, const Receive& receive) const {
    std::optional<KeptStream> use;
    if (!stream.is_none()) use.emplace(convert("stream_and_owner", stream));
    ReceiverCore::Outcome outcome =
        without_gil([&] { return receive(use ? std::optional(use->stream) : std::nullopt); });
    if (!outcome.message) return nb::bool_(outcome.ended);
    const Device device = ReceiverCore::device_of(*outcome.message);
    // Which stream is current depends on the GPU, and only the message says which that is.
    const bool follows_framework = !use && device.is_gpu();
    if (follows_framework) use.emplace(call_python(stream_in_use_, nb::int_(device.index)));
    if (follows_framework || (use && use->owner)) {
      const Unlocked unlocked;
      ReceiverCore::use_on(*outcome.message, use->stream, use->owner);
    }
    return MessageBase::make(message_type_, std::move(*outcome.message), framework_, nb::handle());
  }

  nb::object message_type_, framework_, stream_in_use_;
};

}  // namespace

void bind_receiver(nb::module_& module) {
  nb::class_<ReceiverEnd>(module, "Receiver")
      .def(
          "__init__",
          [](ReceiverEnd* self, const Store& store, nb::handle name,
             std::optional<std::uint64_t> keep_last, std::uint64_t senders, bool may_write,
             bool strict, nb::handle type, nb::handle framework, nb::handle stream_in_use) {
            new (self) ReceiverEnd(store, name, {keep_last, senders, may_write, strict}, type,
                                   framework, stream_in_use);
          },
          "store"_a, "name"_a.none(), "keep_last"_a.none(), "senders"_a, "may_write"_a, "strict"_a,
          "message_type"_a, "framework"_a.none(), "stream_in_use"_a)
      .def("_receive", &ReceiverEnd::receive, "timeout"_a.none(), "stream"_a.none())
      .def("_receive_now", &ReceiverEnd::receive_now, "stream"_a.none())
      .def(
          "_expects_a_ring", [](const ReceiverEnd& self) { return self.core().expects_a_ring(); },
          WithoutGil())
      .def("_raise_for", &ReceiverEnd::raise_for, "ended"_a, "timeout"_a.none())
      .def("recv", &ReceiverEnd::recv, "timeout"_a = nb::none(), "stream"_a = nb::none(),
           "The next message, to be used on `stream`.\n\nRaises Timeout; Closed once the channel "
           "has ended; and PeerLost, once, if the last sender died without closing.")
      .def("__next__",
           [](const ReceiverEnd& self) {
             nb::object found = self.receive(nb::none(), nb::none());
             if (PyBool_Check(found.ptr())) throw nb::stop_iteration();
             return found;
           })
      .def(
          "fileno", [](const ReceiverEnd& self) { return self.end().fileno(); }, WithoutGil(),
          "A descriptor for select and epoll, which is readable while `recv` would not wait.")
      .def(
          "close", [](const ReceiverEnd& self) { self.end().close(); }, WithoutGil(),
          "Messages that were received stay valid. Waits in progress raise Closed.");
}

}  // namespace tensorshm::python
