#pragma once

#include <span>

#include "memory/pipeline.hpp"

// Copies tensors of any strides between any devices. Both calls order their reads after the work
// queued on `stream` (on another GPU than the stream's, after its default stream), and return once
// the bytes have arrived.

namespace tensorshm {

/// A tensor with at least one element, and where its bytes go. Pieces are sorted by offset.
struct Piece {
  Extent to;
  const TensorView* from = nullptr;
  /// Whether to take the bytes as they lie, and not in row-major order. Needs a dense tensor.
  bool as_is = false;
};

/// `given` if it is one of the device's, else its default stream. Throws during a graph capture.
StreamRef stream_on(Backend& device, StreamRef given);

/// If this throws, queued copies may still write to `base`.
void copy_to_memory(StreamRef stream, std::span<const Piece> pieces, Backend& target,
                    std::byte* base);

/// Hands the bytes to `write(offset, bytes)`, in any order and from many threads.
void copy_to_host(StreamRef stream, std::span<const Piece> pieces, const WriteAt& write);

}  // namespace tensorshm
