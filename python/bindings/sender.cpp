#include "channel/sender.hpp"

#include "backend/devices.hpp"
#include "channel_end.hpp"
#include "message.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;
using detail::SenderCore;

struct Plan {
  std::shared_ptr<const channel::Plan> shared;
};

/// Space for a message that is yet to be copied. Dropping it gives the space back.
struct Room {
  std::shared_ptr<channel::Reserved> reserved;
};

bool gpu_is_in_use() { return backend_in_use().device().is_gpu(); }

class SenderEnd : public ChannelEnd<Sender> {
 public:
  SenderEnd(const Store& store, nb::handle name, const SenderOptions& options, nb::handle type)
      : ChannelEnd(store, name, options), reservation_type_(nb::borrow(type)) {}

  SenderEnd(const SenderEnd&) = delete;
  SenderEnd& operator=(const SenderEnd&) = delete;
  ~SenderEnd() {
    const nb::error_scope pending;
    try {
      const Unlocked unlocked;
      end().close();
    } catch (nb::python_error& error) {
      // A signal's handler ended the wait. Ctrl-C is raised again where it can be caught.
      error.matches(PyExc_KeyboardInterrupt) ? PyErr_SetInterrupt()
                                             : error.discard_as_unraisable("closing a sender");
    } catch (const Error&) {
      // Receivers have been told that the sender died.
    }
  }

  SenderCore& core() const { return SenderCore::of(end()); }

  std::uint64_t send(const nb::list& keys, const nb::list& sources, nb::handle metadata,
                     nb::handle timeout, std::uintptr_t stream, bool keep,
                     std::optional<std::uintptr_t> fence, Room* room) const {
    const NamedViews views = to_views(keys, sources);
    const SendOptions options = to_options(metadata, timeout);
    const std::shared_ptr<void> kept = keep ? keep_alive(sources) : nullptr;
    const Unlocked unlocked;
    return core().send(to_stream(stream), views, options, kept,
                       fence ? std::optional(to_stream(*fence)) : std::nullopt,
                       room != nullptr ? std::move(room->reserved) : nullptr);
  }

  std::optional<Room> room_for(const nb::list& keys, const nb::list& sources, nb::handle metadata,
                               nb::handle timeout, bool may_wait) const {
    const NamedViews views = to_views(keys, sources);
    const SendOptions options = to_options(metadata, timeout);
    const Unlocked unlocked;
    auto reserved = core().room_for(views, options, may_wait);
    return reserved ? std::optional(Room{std::move(reserved)}) : std::nullopt;
  }

  nb::object reserve(nb::handle self, nb::handle specs, nb::handle framework, nb::handle metadata,
                     nb::handle timeout, nb::handle stream) {
    const SendOptions options = to_options(metadata, timeout);
    std::shared_ptr<const Prepared> prepared = last_;  // Other threads run during the wait.
    if (!prepared || !prepared->is_for(specs, framework)) {
      const nb::object parts = call_python(self.attr("_prepare"), nb::make_tuple(specs, framework));
      last_ = prepared = std::make_shared<Prepared>(Prepared{
          nb::borrow(specs), nb::borrow(framework), parts[0],
          nb::cast<const Plan&>(parts[1]).shared, parts[2], parts[3], nb::cast<bool>(parts[4])});
    }
    KeptStream use;
    if (!stream.is_none()) {
      use = KeptStream(convert("stream_and_owner", stream));
    } else if (prepared->on_gpu || gpu_is_in_use()) {
      use = KeptStream(call_python(prepared->stream_in_use, self));
    }
    const auto make = [&] {
      return core().reserve(use.stream, prepared->plan, options, use.owner);
    };
    // It keeps the sender, which a last drop would close.
    return MessageBase::make(reservation_type_, without_gil(make), prepared->framework, self);
  }

 private:
  /// What Python made of the last specs and framework.
  struct Prepared {
    bool is_for(nb::handle given_specs, nb::handle given_framework) const {
      if (!specs.is(given_specs) || !framework_name.is(given_framework) || snapshot.is_none())
        return false;
      if (!specs.equal(snapshot)) return false;
      // Equal dicts may differ in their order.
      return nb::len(specs) < 2 || nb::list(specs).equal(nb::list(snapshot));
    }

    nb::object specs, framework_name, snapshot;
    std::shared_ptr<const channel::Plan> plan;
    nb::object framework, stream_in_use;
    bool on_gpu;
  };

  SendOptions to_options(nb::handle metadata, nb::handle timeout) const {
    SendOptions options{.timeout = to_seconds(timeout)};
    if (metadata.is_none()) return options;
    const bool is_dict = PyDict_CheckExact(metadata.ptr());
    options.metadata = to_metadata(
        nb::borrow<nb::dict>(is_dict ? nb::borrow(metadata) : convert("metadata_dict", metadata)));
    return options;
  }

  nb::object reservation_type_;
  std::shared_ptr<const Prepared> last_;
};

}  // namespace

void bind_sender(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("__init__", [](Plan* self, const std::vector<SpecFields>& fields) {
        new (self) Plan{channel::Plan::of(to_specs(fields))};
      });

  nb::class_<Room>(module, "Room").def("close", [](Room& self) { self = {}; });
  nb::class_<SenderEnd>(module, "Sender")
      .def(
          "__init__",
          [](SenderEnd* self, const Store& store, nb::handle name,
             std::optional<std::string_view> device, std::uint64_t capacity, std::uint32_t depth,
             bool broadcast, bool transient, nb::handle type) {
            const ChannelMode mode = broadcast ? ChannelMode::broadcast : ChannelMode::queue;
            new (self)
                SenderEnd(store, name, {to_device(device), capacity, depth, mode, transient}, type);
          },
          "store"_a, "name"_a.none(), "device"_a.none(), "capacity"_a, "depth"_a, "broadcast"_a,
          "transient"_a, "reservation_type"_a)
      .def(
          "_decide_gpu",
          [](const SenderEnd& self, std::optional<std::string_view> wanted) {
            const Device device = self.core().decide_device(to_device(wanted)).device();
            return device.is_gpu() ? device.index : -1;
          },
          "device"_a.none(), WithoutGil())
      .def("_send", &SenderEnd::send, "keys"_a, "sources"_a, "metadata"_a.none(),
           "timeout"_a.none(), "stream"_a, "keep"_a, "fence"_a.none(), "room"_a.none())
      .def("_room_for", &SenderEnd::room_for, "keys"_a, "sources"_a, "metadata"_a.none(),
           "timeout"_a.none(), "may_wait"_a)
      .def("_wake_waits",
           [](const SenderEnd& self) { self.core().member().control().space.wake_all(); })
      .def(
          "_wait_for_receivers",
          [](const SenderEnd& self, std::uint32_t count, double timeout) {
            self.end().wait_for_receivers(count, Seconds(timeout));
          },
          WithoutGil())
      .def("_note_failure", [](const SenderEnd& self) { self.core().note_failure(); })
      .def(
          "reserve",
          [](nb::pointer_and_handle<SenderEnd> self, nb::handle specs, nb::handle framework,
             nb::handle metadata, nb::handle timeout, nb::handle stream) {
            return self.p->reserve(self.h, specs, framework, metadata, timeout, stream);
          },
          "specs"_a.none(), nb::kw_only(), "framework"_a = nb::none(), "metadata"_a = nb::none(),
          "timeout"_a = nb::none(), "stream"_a = nb::none(),
          "Space for `{\"key\": (shape, dtype)}`, to write in place on `stream`. It is not zeroed.")
      .def(
          "close", [](const SenderEnd& self) { self.end().close(); }, WithoutGil(),
          "Waits until its streams have finished what was sent, but not for receivers.");
  module.def("gpu_is_in_use", gpu_is_in_use);
}

}  // namespace tensorshm::python
