// Embedded in the library: as PTX for CUDA, and as source for hipRTC to compile.

#include "backend/batch.hpp"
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

}  // namespace tensorshm
