#include "memory/batch_buffer.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "backend/devices.hpp"
#include "os/huge_pages.hpp"
#include "os/log.hpp"
#include "os/memfd.hpp"
#include "os/system_error.hpp"

namespace tensorshm {
namespace {

std::atomic<std::size_t> held_batch_buffers{0};

std::uint64_t state_page_bytes() { return static_cast<std::uint64_t>(::getpagesize()); }

}  // namespace

class BatchBuffer::View final : public detail::TensorOwner {
 public:
  View(std::shared_ptr<BatchBuffer> buffer, std::uint64_t bytes, bool is_readers)
      : size(static_cast<std::int64_t>(bytes)),
        buffer_(std::move(buffer)),
        is_readers_(is_readers) {
    if (is_readers_) ++held_batch_buffers;
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() override {
    if (!is_readers_) return;
    --held_batch_buffers;
    // The count has grown in a child too.
    if (!is_retired && os::fork_count() == forks_before_) buffer_->state().store(free);
  }

  bool writable() const noexcept override { return true; }

  const std::int64_t size;
  const std::int64_t stride = 1;
  std::atomic<bool> is_retired{false};

 private:
  std::shared_ptr<BatchBuffer> buffer_;
  bool is_readers_;
  std::uint64_t forks_before_ = os::fork_count();
};

BatchBuffer::BatchBuffer(int memfd, std::uint64_t bytes)
    : mapping_(os::reserve_addresses(bytes)),
      data_(mapping_.first(mapping_.size() - state_page_bytes())) {
  if (::mmap(mapping_.data(), mapping_.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             memfd, 0) == MAP_FAILED) {
    const int refusal = errno;
    ::munmap(mapping_.data(), mapping_.size());
    errno = refusal;
    os::throw_errno("map a batch");
  }
}

BatchBuffer::~BatchBuffer() {
  if (!usage.gpus.empty() && !usage.stamp.inherited()) usage.gpus[0]->memory().unpin(data_);
  ::munmap(mapping_.data(), mapping_.size());
}

std::shared_ptr<BatchBuffer> BatchBuffer::create(std::uint64_t capacity_bytes,
                                                 std::uint64_t used_bytes) {
  const std::uint64_t bytes = round_up(capacity_bytes, state_page_bytes()) + state_page_bytes();
  os::Fd memfd = os::make_memfd("tensorshm-batch", bytes);
  std::shared_ptr<BatchBuffer> buffer = open(memfd.get());
  buffer->memfd_ = std::move(memfd);
  os::PageSupply().populate(buffer->data_.first(std::min(used_bytes, capacity_bytes)));
  return buffer;
}

std::shared_ptr<BatchBuffer> BatchBuffer::open(int memfd) {
  const off_t bytes = ::lseek(memfd, 0, SEEK_END);
  if (bytes < 0) os::throw_errno("size a batch's buffer");
  return released_after_work(
      std::unique_ptr<BatchBuffer>(new BatchBuffer(memfd, static_cast<std::uint64_t>(bytes))));
}

os::SharedWord<std::uint32_t>& BatchBuffer::state() const {
  return *reinterpret_cast<os::SharedWord<std::uint32_t>*>(data_.data() + data_.size());
}

Tensor BatchBuffer::view(std::uint64_t bytes, bool is_readers) {
  if (bytes > data_.size()) fail<FormatError>("a batch is larger than its buffer");
  const auto owner = std::make_shared<View>(shared_from_this(), bytes, is_readers);
  tensor_ = owner;
  return View::make_tensor(owner, data_.data(), {&owner->size, 1}, {&owner->stride, 1},
                           DType::uint8, Device::cpu());
}

Tensor BatchBuffer::write(std::uint64_t bytes) { return view(bytes, false); }

void BatchBuffer::close_memfd() { memfd_ = {}; }

Tensor BatchBuffer::read(std::uint64_t bytes) { return view(bytes, true); }

void BatchBuffer::end_copies() {
  if (const auto held = tensor_.lock(); held && !usage.gpus.empty()) held->is_retired = true;
}

void BatchBuffer::pin(Device gpu) {
  if (std::exchange(tried_to_pin_, true)) return;
  try {
    Backend& backend = backend_for(gpu);
    backend.memory().pin(data_, Access::write);
    usage.gpus = {&backend};
  } catch (const Error& refusal) {
    os::log([&] { return fmt::format("stages a batch's copy to the GPU: {}", refusal.what()); });
  }
}

std::size_t BatchBuffer::count_held() { return held_batch_buffers; }

}  // namespace tensorshm
