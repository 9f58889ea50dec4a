// Embedded in the library: as PTX for CUDA, and as source for hipRTC to compile.

#include "backend/batch.hpp"
#include "backend/scatter.hpp"
#include "backend/strided.hpp"

namespace tensorshm {

struct alignas(16) Word16 {
  long long low;
  long long high;
};

template <class Word>
__device__ void copy_words(char* to, const StridedSource& from) {
  const long long run_words = from.run_bytes / sizeof(Word);
  const long long step = static_cast<long long>(gridDim.x) * blockDim.x;
  for (long long word = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
       word < run_words * from.run_count; word += step) {
    const auto* run = reinterpret_cast<const Word*>(run_address(from, word / run_words));
    reinterpret_cast<Word*>(to)[word] = run[word % run_words];
  }
}

extern "C" __global__ void copy_strided(char* to, const StridedSource from) {
  switch (from.word_bytes) {
    case 16:
      return copy_words<Word16>(to, from);
    case 8:
      return copy_words<long long>(to, from);
    case 4:
      return copy_words<int>(to, from);
    case 2:
      return copy_words<short>(to, from);
    default:
      return copy_words<char>(to, from);
  }
}

template <class Word>
__device__ void copy_share(const Copy copy) {
  const long long step = static_cast<long long>(CopyBatch::blocks_for_each) * blockDim.x;
  const long long first = blockIdx.x % CopyBatch::blocks_for_each * blockDim.x + threadIdx.x;
  const long long words = copy.bytes / sizeof(Word);
  for (long long word = first; word < words; word += step)
    reinterpret_cast<Word*>(copy.to)[word] = reinterpret_cast<const Word*>(copy.from)[word];
  for (long long byte = words * sizeof(Word) + first; byte < copy.bytes; byte += step)
    copy.to[byte] = copy.from[byte];
}

extern "C" __global__ void copy_batch(const CopyBatch batch) {
  const Copy copy = batch.copies[blockIdx.x / CopyBatch::blocks_for_each];
  const auto address = reinterpret_cast<unsigned long long>(copy.from);
  if (address % sizeof(Word16) == 0) return copy_share<Word16>(copy);
  if (address % sizeof(int) == 0) return copy_share<int>(copy);
  copy_share<char>(copy);
}

constexpr unsigned lanes = 32;

// A lane asks for several words before it stores one, so a few blocks of threads fill the link.
template <class Word>
__device__ void copy_unit(const Scatter::Unit unit, unsigned lane) {
  constexpr unsigned depth = 4;
  const auto* from = reinterpret_cast<const Word*>(unit.from);
  auto* to = reinterpret_cast<Word*>(unit.to);
  const unsigned words = unit.bytes / sizeof(Word);
  unsigned word = lane;
  for (; word + (depth - 1) * lanes < words; word += depth * lanes) {
    Word held[depth];
    for (unsigned i = 0; i < depth; ++i) held[i] = from[word + i * lanes];
    for (unsigned i = 0; i < depth; ++i) to[word + i * lanes] = held[i];
  }
  for (; word < words; word += lanes) to[word] = from[word];
}

extern "C" __global__ void scatter(const Scatter job) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned count = unit_count(job);
  for (unsigned number = thread / lanes; number < count; number += gridDim.x * blockDim.x / lanes) {
    const Scatter::Unit unit = unit_of(job, number);
    const auto bits = reinterpret_cast<unsigned long long>(unit.to) |
                      reinterpret_cast<unsigned long long>(unit.from) | unit.bytes;
    if (bits % sizeof(Word16) == 0) {
      copy_unit<Word16>(unit, thread % lanes);
    } else if (bits % sizeof(int) == 0) {
      copy_unit<int>(unit, thread % lanes);
    } else {
      copy_unit<char>(unit, thread % lanes);
    }
  }
}

}  // namespace tensorshm
