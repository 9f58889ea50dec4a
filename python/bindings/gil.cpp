#include "gil.hpp"

#include <unistd.h>

#include <atomic>

namespace tensorshm::python {
namespace {

/// `call` is C, so the only thing that can unwind out of it is the end of the thread.
template <class Call>
auto park_if_ended(const Call& call) {
  try {
    return call();
  } catch (...) {
    for (;;) ::pause();
  }
}

std::atomic<bool> leaks{false};
std::atomic<int> letting_go{0};

}  // namespace

Unlocked::~Unlocked() {
  park_if_ended([this] { PyEval_RestoreThread(state_); });
}

Locked::Locked() : state_(park_if_ended([] { return PyGILState_Ensure(); })) {}

nb::object call_python(nb::handle function, nb::handle argument) {
  PyObject* result = park_if_ended(
      [&] { return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::shared_ptr<void> keep_alive(nb::handle object) {
  if (object.is_none()) return nullptr;
  if (object.is(nb::handle(Py_True))) return {std::shared_ptr<void>(), Py_True};
  return {object.inc_ref().ptr(), [](PyObject* kept) {
            ++letting_go;
            if (!leaks && Py_IsInitialized() != 0) {
              const Locked locked;
              park_if_ended([kept] { Py_DecRef(kept); });
            }
            --letting_go;
          }};
}

void leak_kept_objects() {
  leaks = true;
  const Unlocked unlocked;
  // In a forked child, the count may be of a thread that did not come along.
  for (int waits = 0; letting_go != 0 && waits < 100; ++waits) ::usleep(1000);
}

}  // namespace tensorshm::python
