#include "memory/pipeline.hpp"

#include <atomic>
#include <cstring>
#include <exception>
#include <mutex>

#include "backend/host/host.hpp"
#include "memory/staging_buffer.hpp"
#include "os/huge_pages.hpp"
#include "os/process.hpp"
#include "os/streaming_copy.hpp"
#include "os/wait.hpp"

namespace tensorshm {
namespace {

// Twelve fast cores fill the link, and slower ones need more. Each needs pinned buffers.
constexpr std::size_t most_threads = 16;
constexpr std::size_t least_chunks_for_a_thread = 2;

/// Destination bytes that travel in one buffer: a part of a large extent, or many small ones. No
/// chunk crosses a multiple of the buffer's size, so one thread makes and fills each huge page.
struct Chunk {
  std::uint64_t limit() const { return round_up(begin + 1, StagingBuffer::buffer_bytes); }

  std::size_t first_extent = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// Hands out the chunks of one transfer to its threads.
class Pipeline {
 public:
  explicit Pipeline(std::span<const Extent> extents) : extents_(extents) {
    for (std::size_t i = 0; i < extents.size(); ++i) {
      const std::uint64_t end = extents[i].offset + extents[i].bytes;
      for (std::uint64_t at = extents[i].offset; at < end; at = chunks_.back().end) {
        if (chunks_.empty() || at - chunks_.back().end >= tensor_alignment_bytes ||
            at >= chunks_.back().limit()) {
          chunks_.push_back({i, at, at});
        }
        chunks_.back().end = std::min(end, chunks_.back().limit());
      }
      total_bytes_ += extents[i].bytes;
    }
  }

  /// Runs `work` on several threads, this one among them, and passes on the first exception.
  void run(const std::function<void()>& work, const Progress& progress) {
    if (chunks_.empty()) return;
    progress_ = &progress;
    const auto guarded = [&] {
      try {
        work();
      } catch (...) {
        const std::lock_guard lock(mutex_);
        if (!error_) error_ = std::current_exception();
        next_ = chunks_.size();
      }
    };
    const std::size_t threads = std::min({std::size_t{os::processor_count()}, most_threads,
                                          chunks_.size() / least_chunks_for_a_thread});
    std::vector<std::thread> helpers;
    helpers.reserve(threads);
    try {
      while (helpers.size() + 1 < threads)
        helpers.push_back(os::start_thread("tensorshm-copy", guarded));
    } catch (const Error&) {
      // Fewer threads do the same work.
    }
    guarded();
    for (std::thread& helper : helpers) helper.join();
    if (error_) std::rethrow_exception(error_);
    if (progress) progress(total_bytes_, total_bytes_);
  }

  /// Null when there is no more to do.
  const Chunk* take() {
    const std::size_t index = next_++;
    if (index >= chunks_.size()) return nullptr;
    if (std::this_thread::get_id() == caller_) {
      os::check_interrupt();
      if (*progress_)
        (*progress_)(std::min(index * StagingBuffer::buffer_bytes, total_bytes_), total_bytes_);
    }
    return &chunks_[index];
  }

  /// Calls `part(extent, from, at, bytes)`, where `at` counts from the start of the chunk.
  template <class Part>
  void for_each_part(const Chunk& chunk, const Part& part) const {
    for (std::size_t i = chunk.first_extent; i < extents_.size() && extents_[i].offset < chunk.end;
         ++i) {
      const std::uint64_t begin = std::max(chunk.begin, extents_[i].offset);
      const std::uint64_t end = std::min(chunk.end, extents_[i].offset + extents_[i].bytes);
      if (begin < end) part(i, begin - extents_[i].offset, begin - chunk.begin, end - begin);
    }
  }

  void read_chunk(const Chunk& chunk, std::byte* out, const ReadPart& read) const {
    std::uint64_t filled = 0;
    for_each_part(chunk, [&](auto extent, auto from, auto at, auto bytes) {
      std::memset(out + filled, 0, at - filled);
      read(extent, from, {out + at, bytes});
      filled = at + bytes;
    });
  }

 private:
  std::span<const Extent> extents_;
  std::vector<Chunk> chunks_;
  std::uint64_t total_bytes_ = 0;
  std::atomic<std::size_t> next_{0};
  std::thread::id caller_ = std::this_thread::get_id();
  const Progress* progress_ = nullptr;
  std::mutex mutex_;
  std::exception_ptr error_;
};

/// Calls `prepare(chunk)` while a chunk is on the link, and then `write` for its parts.
template <class Prepare>
void run_download(Backend& source, Sources sources, std::span<const Extent> extents,
                  const Prepare& prepare, const WriteAt& write) {
  Pipeline pipeline(extents);
  const auto work = [&] {
    const StagingBuffer::Borrowed staging = StagingBuffer::borrow(source);
    const auto request = [&](const Chunk* chunk, std::size_t turn) {
      if (chunk == nullptr) return chunk;
      pipeline.for_each_part(*chunk, [&](auto extent, auto from, auto at, auto bytes) {
        source.kernels().copy(staging->stream(), staging->buffer(turn).data() + at,
                              static_cast<const std::byte*>(sources[extent]) + from, bytes);
      });
      staging->event(turn).record(staging->stream());
      return chunk;
    };
    const Chunk* chunk = request(pipeline.take(), 0);
    for (std::size_t turn = 0; chunk != nullptr; ++turn) {
      const Chunk* next = request(pipeline.take(), turn + 1);
      prepare(*chunk);
      staging->event(turn).wait();
      pipeline.for_each_part(*chunk, [&](auto /*extent*/, auto /*from*/, auto at, auto bytes) {
        write(chunk->begin + at, staging->buffer(turn).subspan(at, bytes));
      });
      chunk = next;
    }
  };
  pipeline.run(work, {});
}

}  // namespace

void make_huge_pages(Range range) {
  const Extent whole{0, range.size() - range.size() % os::huge_page_bytes};
  upload(host::backend(), range.data(), {&whole, 1},
         [](auto /*extent*/, auto /*from*/, auto /*out*/) {});
}

void upload(Backend& target, std::byte* base, std::span<const Extent> extents, const ReadPart& read,
            const Progress& progress) {
  Pipeline pipeline(extents);
  os::PageSupply pages;
  const auto in_place = [&] {
    while (const Chunk* chunk = pipeline.take()) {
      pages.populate({base + chunk->begin, base + chunk->end});
      pipeline.read_chunk(*chunk, base + chunk->begin, read);
    }
  };
  const auto staged = [&] {
    const StagingBuffer::Borrowed staging = StagingBuffer::borrow(target);
    for (std::size_t turn = 0; const Chunk* chunk = pipeline.take(); ++turn) {
      staging->event(turn).wait();
      std::byte* buffer = staging->buffer(turn).data();
      pipeline.read_chunk(*chunk, buffer, read);
      target.kernels().copy(staging->stream(), base + chunk->begin, buffer,
                            chunk->end - chunk->begin);
      staging->event(turn).record(staging->stream());
    }
    for (const std::size_t turn : {0, 1}) staging->event(turn).wait();
  };
  target.device().is_gpu() ? pipeline.run(staged, progress) : pipeline.run(in_place, progress);
}

void download(Backend& source, Sources sources, std::span<const Extent> extents,
              const WriteAt& write) {
  run_download(source, sources, extents, [](const Chunk& /*chunk*/) {}, write);
}

void download(Backend& source, Sources sources, std::span<const Extent> extents, std::byte* base) {
  os::PageSupply pages;
  run_download(
      source, sources, extents,
      [&](const Chunk& chunk) { pages.populate({base + chunk.begin, base + chunk.end}); },
      [base](auto offset, auto bytes) { os::streaming_copy(base + offset, bytes); });
}

}  // namespace tensorshm
