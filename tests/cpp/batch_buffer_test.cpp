#include "memory/batch_buffer.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "backend/devices.hpp"
#include "rig.hpp"

namespace tensorshm::test {
namespace {

/// A worker's buffer that has been sent, and the reader's mapping of it.
struct SentBuffer {
  static constexpr std::uint64_t bytes = (3 << 20) + 5;

  SentBuffer() {
    std::memset(workers->write(bytes).data(), 7, bytes);
    workers->mark_sent();
    workers->close_memfd();
  }

  std::shared_ptr<BatchBuffer> workers = BatchBuffer::create(bytes, bytes);
  std::shared_ptr<BatchBuffer> readers = BatchBuffer::open(workers->memfd().get());
};

}  // namespace

TEST(BatchBuffer, IsFreeOnceNeitherSideHasATensorOfIt) {
  const SentBuffer buffer;
  EXPECT_FALSE(buffer.workers->is_free());
  std::optional<Tensor> held = buffer.readers->read(SentBuffer::bytes);
  buffer.readers->end_copies();
  EXPECT_EQ(held->data<std::uint8_t>()[SentBuffer::bytes - 1], 7);
  EXPECT_EQ(std::pair(buffer.workers->is_free(), BatchBuffer::count_held()), std::pair(false, 1UL));
  held.reset();
  EXPECT_EQ(std::pair(buffer.workers->is_free(), BatchBuffer::count_held()), std::pair(true, 0UL));
  held = buffer.workers->write(1);
  EXPECT_FALSE(buffer.workers->is_free());
  EXPECT_THROW(buffer.readers->read(2 * SentBuffer::bytes), FormatError);
}

TEST(BatchBuffer, IsFreedByNeitherSideOfAFork) {
  const SentBuffer buffer;
  std::optional<Tensor> held = buffer.readers->read(1);
  const pid_t child = ::fork();
  held.reset();
  if (child == 0) ::_exit(0);
  ASSERT_EQ(::waitpid(child, nullptr, 0), child);
  EXPECT_FALSE(buffer.workers->is_free());
}

TEST_P(GpuTest, APinnedBatchBufferIsCopiedFromAndIsNotUsedAgainIfItsTensorIsKept) {
  const Tensor target = upload(Bytes(SentBuffer::bytes));
  const SentBuffer buffer;
  for (const bool is_kept : {false, true}) {
    buffer.workers->mark_sent();
    std::optional<Tensor> held = buffer.readers->read(SentBuffer::bytes);
    buffer.readers->pin(device());
    EXPECT_EQ(buffer.readers->usage.gpus.size(), 1U);
    backend_for(device()).kernels().copy(stream, target.data(), held->data(), held->nbytes());
    wait_for_stream(device(), stream);
    if (!is_kept) held.reset();
    buffer.readers->end_copies();
    held.reset();
    EXPECT_EQ(buffer.workers->is_free(), !is_kept);
  }
  EXPECT_EQ(read(target), Bytes(SentBuffer::bytes, 7));
}

}  // namespace tensorshm::test
