#pragma once

#include "bindings.hpp"

// Python's Sender and Receiver derive from classes whose most frequent calls are made here, since
// each Python frame would add a tenth to a message's time. They call Python for all that is rare.

namespace tensorshm::python {

/// Joining and the last drop may wait, and so let go of the GIL.
template <class End>
class ChannelEnd {
 public:
  template <class Options>
  ChannelEnd(const Store& store, nb::handle name, const Options& options)
      : arguments_(nb::module_::import_("tensorshm._arguments")) {
    const std::string_view checked = to_name(name);
    const Unlocked unlocked;
    end_.emplace(store, checked, options);
  }
  ChannelEnd(const ChannelEnd&) = delete;
  ChannelEnd& operator=(const ChannelEnd&) = delete;
  ~ChannelEnd() {
    const Unlocked unlocked;
    end_.reset();
  }

  const End& end() const { return *end_; }

 protected:
  /// Calls a function of tensorshm._arguments.
  nb::object convert(const char* function, nb::handle value) const {
    return call_python(nb::getattr(arguments_, function), value);
  }
  Seconds to_seconds(nb::handle timeout) const {
    if (timeout.is_none()) return forever;
    if (PyFloat_CheckExact(timeout.ptr())) return Seconds(PyFloat_AsDouble(timeout.ptr()));
    return Seconds(nb::cast<double>(convert("seconds", timeout)));
  }

 private:
  nb::object arguments_;
  std::optional<End> end_;
};

/// From a handle and what must be kept so that it goes on existing.
struct KeptStream {
  explicit KeptStream(nb::handle pair)
      : stream(to_stream(nb::cast<std::uintptr_t>(pair[0]))),
        owner(keep_alive(nb::object(pair[1]))) {}
  KeptStream() = default;

  StreamRef stream;
  std::shared_ptr<void> owner;
};

}  // namespace tensorshm::python
