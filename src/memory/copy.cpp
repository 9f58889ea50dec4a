#include "memory/copy.hpp"

#include <cstring>
#include <map>

#include "backend/devices.hpp"
#include "backend/gather.hpp"
#include "core/fail.hpp"
#include "memory/mapping.hpp"
#include "memory/release.hpp"

namespace tensorshm {
namespace {

using Pieces = std::vector<Piece>;

std::map<Backend*, Pieces> by_source(std::span<const Piece> pieces) {
  std::map<Backend*, Pieces> groups;
  for (const Piece& piece : pieces) groups[&backend_for(piece.from->device)].push_back(piece);
  return groups;
}

std::vector<Extent> extents_of(std::span<const Piece> pieces) {
  std::vector<Extent> extents;
  extents.reserve(pieces.size());
  for (const Piece& piece : pieces) extents.push_back(piece.to);
  return extents;
}

/// Room on the source's device to make its strided tensors dense, one at a time, before they leave.
class Scratch {
 public:
  Scratch(Backend& backend, const Pieces& pieces) : backend_(backend) {
    std::uint64_t bytes = 0;
    for (const Piece& piece : pieces) bytes = std::max(bytes, piece.as_is ? 0 : piece.to.bytes);
    if (bytes == 0) return;
    bytes = round_up(bytes, backend.memory().granularity_bytes());
    std::vector<os::Fd> segments;
    Region region{.bytes = bytes, .segment_bytes = bytes};
    mapping_ = Mapping::create(backend, region, segments);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    const bool work_may_be_queued = std::uncaught_exceptions() > 0;
    if (mapping_ && work_may_be_queued) release_after_work({&backend_}, {}, std::move(mapping_));
  }

  const void* dense(StreamRef stream, const Piece& piece) {
    if (piece.as_is) return piece.from->data;
    backend_.kernels().copy_strided(stream, mapping_->range().data(), plan_strided(*piece.from));
    return mapping_->range().data();
  }

 private:
  Backend& backend_;
  std::shared_ptr<Mapping> mapping_;
};

void copy_from_host(const Pieces& pieces, Backend& target, std::byte* base) {
  upload(target, base, extents_of(pieces), [&](std::size_t i, auto from, Range out) {
    if (!pieces[i].as_is) return gather(plan_strided(*pieces[i].from), from, out);
    std::memcpy(out.data(), static_cast<const std::byte*>(pieces[i].from->data) + from, out.size());
  });
}

void copy_within_gpu(StreamRef stream, const Pieces& pieces, Backend& gpu, std::byte* base) {
  // Such a copy is over before the next is queued, but a few do not pay for loading the kernel.
  const auto is_small = [](const Piece& it) { return it.as_is && it.to.bytes <= 2 << 20; };
  const bool batches = std::ranges::count_if(pieces, is_small) >= 256;
  std::vector<Copy> batch;
  for (const Piece& piece : pieces) {
    auto* const to = reinterpret_cast<char*>(base + piece.to.offset);
    if (batches && is_small(piece) && piece.to.offset % 16 == 0) {
      batch.push_back(
          {to, static_cast<const char*>(piece.from->data), static_cast<long long>(piece.to.bytes)});
    } else if (piece.as_is) {
      gpu.kernels().copy(stream, to, piece.from->data, piece.to.bytes);
    } else {
      gpu.kernels().copy_strided(stream, to, plan_strided(*piece.from));
    }
  }
  gpu.kernels().copy_batch(stream, batch);
  wait_for_stream(gpu.device(), stream);
}

void copy_between_gpus(StreamRef stream, const Pieces& pieces, Backend& source, Backend& target,
                       std::byte* base) {
  Scratch scratch(source, pieces);
  try {
    for (const Piece& piece : pieces) {
      source.kernels().copy_to_peer(stream, target.device(), base + piece.to.offset,
                                    scratch.dense(stream, piece), piece.to.bytes);
    }
    wait_for_stream(source.device(), stream);
  } catch (...) {
    source.streams().drain();  // The target's release waits for its own GPU, not for this one.
    throw;
  }
}

/// `send(sources, extents)` takes bytes that are ready, and returns once it has them.
template <class Send>
void download_from(StreamRef stream, const Pieces& pieces, Backend& source, const Send& send) {
  const auto send_when_ready = [&](std::span<const Piece> batch, Sources sources) {
    wait_for_stream(source.device(), stream);
    send(sources, extents_of(batch));
  };
  Scratch scratch(source, pieces);
  Pieces batch;
  std::vector<const void*> sources;
  for (const Piece& piece : pieces) {
    const void* dense = scratch.dense(stream, piece);
    if (piece.as_is) {
      batch.push_back(piece);
      sources.push_back(dense);
    } else {
      send_when_ready({&piece, 1}, {&dense, 1});
    }
  }
  send_when_ready(batch, sources);
}

}  // namespace

StreamRef stream_on(Backend& device, StreamRef given) {
  const StreamRef stream = device.streams().owns(given) ? given : StreamRef{};
  if (device.streams().inspect(stream).capturing) {
    fail<InvalidArgument>(
        "the stream is capturing a graph, and publishing cannot be captured; end the capture "
        "first");
  }
  return stream;
}

void copy_to_memory(StreamRef stream, std::span<const Piece> pieces, Backend& target,
                    std::byte* base) {
  for (const auto& [source, group] : by_source(pieces)) {
    if (!source->device().is_gpu()) {
      wait_for_stream(source->device(), stream);
      copy_from_host(group, target, base);
    } else if (source == &target) {
      copy_within_gpu(stream_on(target, stream), group, target, base);
    } else if (target.device().is_gpu()) {
      copy_between_gpus(stream_on(*source, stream), group, *source, target, base);
    } else {
      download_from(stream_on(*source, stream), group, *source,
                    [base, gpu = source](Sources sources, std::span<const Extent> extents) {
                      download(*gpu, sources, extents, base);
                    });
    }
  }
}

void copy_to_host(StreamRef stream, std::span<const Piece> pieces, const WriteAt& write) {
  for (const auto& [source, group] : by_source(pieces)) {
    download_from(stream_on(*source, stream), group, *source,
                  [&, device = source](Sources sources, std::span<const Extent> extents) {
                    download(*device, sources, extents, write);
                  });
  }
}

}  // namespace tensorshm
