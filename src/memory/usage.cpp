#include "memory/usage.hpp"

#include <algorithm>

#include "backend/devices.hpp"

namespace tensorshm {

StreamUser::~StreamUser() {
  if (streams_.empty() || usage_->stamp.inherited()) return;
  const std::lock_guard lock(usage_->mutex);
  for (const auto& [gpu, stream] : streams_) try_to_mark(*gpu, stream, usage_->marks);
}

void StreamUser::record_stream(Device device, StreamRef stream) {
  const std::pair use{&backend_for(device), stream};
  // No release could wait for a stream of another context, which this refuses. A thread mostly
  // names one stream again and again, and then pays no driver call.
  thread_local StreamRef accepted;
  if (!is_default(stream) && stream != accepted) {
    use.first->streams().owns(stream);
    accepted = stream;
  }
  const std::lock_guard lock(usage_->mutex);
  if (std::ranges::count(streams_, use) == 0) streams_.push_back(use);
}

}  // namespace tensorshm
