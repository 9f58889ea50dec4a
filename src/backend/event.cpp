#include "backend/event.hpp"

#include "backend/devices.hpp"
#include "os/wait.hpp"

namespace tensorshm {

void Event::wait() const {
  os::poll_until(os::Deadline(forever), [this] { return reached(); });
}

void wait_for_stream(Device device, StreamRef stream) {
  const bool is_elsewhere =
      stream != StreamRef{} && !(device.is_gpu() && backend_for(device).streams().owns(stream));
  Backend& backend = is_elsewhere ? backend_for(stream) : backend_for(device);
  if (backend.streams().inspect(stream).capturing) {
    throw InvalidArgument("cannot wait for a stream during graph capture; end the capture first");
  }
  Event event(backend);
  event.record(stream);
  event.wait();
}

}  // namespace tensorshm
