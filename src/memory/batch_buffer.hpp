#pragma once

#include <memory>

#include "memory/usage.hpp"
#include "os/shared_word.hpp"

namespace tensorshm {

/// Host memory that a data loader's worker fills and the training process reads, again and again.
/// Each is a memfd of its own, so the kernel frees it when the last process lets go. A word after
/// the data says whether the reader has it. Calls on one buffer must not overlap, but any thread
/// may drop its tensors.
class TENSORSHM_API BatchBuffer : public std::enable_shared_from_this<BatchBuffer> {
 public:
  /// For the worker. The first `used_bytes` get their pages now.
  static std::shared_ptr<BatchBuffer> create(std::uint64_t capacity_bytes,
                                             std::uint64_t used_bytes);
  /// For the reader, which keeps no descriptor.
  static std::shared_ptr<BatchBuffer> open(int memfd);

  BatchBuffer(const BatchBuffer&) = delete;
  BatchBuffer& operator=(const BatchBuffer&) = delete;
  ~BatchBuffer();

  std::uint64_t capacity_bytes() const { return data_.size(); }
  /// Empty once the buffer has been sent.
  const os::Fd& memfd() const { return memfd_; }

  /// The worker's calls. The first bytes of a free buffer can be written, and then sent.
  bool is_free() const { return tensor_.expired() && state().load() == free; }
  Tensor write(std::uint64_t bytes);
  void mark_sent() { state().store(sent); }
  void close_memfd();

  /// The reader's view of what was sent. Dropping it frees the buffer, unless the process has
  /// forked meanwhile, since the child may go on reading.
  Tensor read(std::uint64_t bytes);
  /// Lets the GPU's copies read it directly. If the driver refuses, they are only slower.
  void pin(Device gpu);
  /// Call it once the copies are done. If a pinned buffer's tensor is still alive, the buffer is
  /// not used again, because its holder could queue a copy from it that nobody waits for.
  void end_copies();
  /// How many tensors from read() are alive in this process.
  static std::size_t count_held();

  Usage usage;

 private:
  enum State : std::uint32_t { free, sent };
  class View;

  BatchBuffer(int memfd, std::uint64_t bytes);
  os::SharedWord<std::uint32_t>& state() const;
  Tensor view(std::uint64_t bytes, bool is_readers);

  Range mapping_;
  Range data_;
  os::Fd memfd_;
  std::weak_ptr<View> tensor_;
  bool tried_to_pin_ = false;
};

}  // namespace tensorshm
