#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "os/wait.hpp"

namespace tensorshm::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object types = nb::module_::import_("tensorshm._errors").attr("BY_CODE");
    const nb::object type = types[nb::int_(static_cast<int>(error.code()))];
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    PyErr_SetObject(type.ptr(), message.ptr());
  }
}

// Python runs signal handlers on the main thread alone.
void check_signals() {
  if (::syscall(SYS_gettid) != ::getpid() || Py_IsInitialized() == 0) return;
  const Locked locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Lets one thread end another's waits in the library.
struct Cancellation {
  nb::object run(nb::handle function, nb::handle argument) const {
    const os::EndWaitsIf condition(is_cancelled, "the call was cancelled");
    return call_python(function, argument);
  }

  std::atomic<bool> is_cancelled{false};
};

}  // namespace

std::string_view text(nb::handle value, const char* what) {
  if (!nb::isinstance<nb::str>(value)) {
    fail<InvalidArgument>("{} must be a str, not {}", what, nb::inst_name(value).c_str());
  }
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (bytes == nullptr) {
    PyErr_Clear();
    fail<InvalidArgument>("{} has a lone surrogate, and so is not valid UTF-8", what);
  }
  return {bytes, static_cast<std::size_t>(size)};
}

std::filesystem::path to_path(const nb::bytes& encoded) {
  return std::string(encoded.c_str(), encoded.size());
}

nb::bytes from_path(const std::filesystem::path& path) {
  return nb::bytes(path.c_str(), path.native().size());
}

Metadata to_metadata(const nb::dict& pairs) {
  Metadata metadata;
  for (const auto [key, value] : pairs) {
    const std::string name(text(key, "a metadata key"));
    metadata[name] =
        text(value, fmt::format("the metadata under {}", nb::repr(key).c_str()).c_str());
  }
  return metadata;
}

nb::dict from_metadata(const Metadata& metadata) {
  nb::dict pairs;
  for (const auto& [key, value] : metadata) pairs[nb::cast(key)] = value;
  return pairs;
}

nb::tuple to_tuple(std::span<const std::int64_t> dims, std::int64_t scale) {
  nb::list items;
  for (const std::int64_t value : dims) items.append(value * scale);
  return nb::tuple(items);
}

}  // namespace tensorshm::python

NB_MODULE(_core, module) {
  using namespace tensorshm::python;
  // Frameworks keep tensors until after the interpreter's end, and that is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  tensorshm::os::set_interrupt_check(check_signals);
  module.attr("__version__") = TENSORSHM_RELEASE;
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(leak_kept_objects));
  nb::class_<Cancellation>(module, "Cancellation")
      .def(nb::init<>())
      .def("run", &Cancellation::run, nb::arg("function"), nb::arg("argument").none())
      .def("cancel", [](Cancellation& self) { self.is_cancelled = true; });
  bind_tensor(module);
  bind_sources(module);
  bind_entry(module);
  bind_store(module);
  bind_checkpoint(module);
  bind_reference(module);
  bind_pool(module);
  bind_ipc(module);
  bind_message(module);
  bind_sender(module);
  bind_receiver(module);
  bind_group(module);
  bind_cache(module);
  bind_replica(module);
  bind_batch_buffer(module);
}
