#pragma once

#include "backend/portable.hpp"

namespace tensorshm {

/// Work on the difference between two versions of some tensors. Every pointer is the device's.
///
/// Each tensor is cut into tiles, which are numbered through all tensors. A tile's difference is a
/// list of 32-bit records in any order, each with the index of a 16-bit unit in its high half and
/// that unit's new bits in its low half. A tile that has room for no more records than it gets is
/// given as its new bytes instead. Ranks exchange these records and checksums, so both are a
/// format.
struct Delta {
  static constexpr unsigned tile_bytes = 128 << 10;
  /// A thread's share of a tile is a strand: the same word in each row of one band of the tile.
  static constexpr unsigned lanes = 32;
  static constexpr unsigned rows = 32;
  static constexpr unsigned strands = 256;
  /// Threads add to different slots, so that they do not queue up.
  static constexpr unsigned sum_slots = 256;

  enum class Action : unsigned char {
    checksum,  ///< Of the newer version.
    compare,   ///< Both checksums, and each tile's count of changed units.
    encode,
    apply,
  };

  struct alignas(16) Word {
    unsigned long long low;
    unsigned long long high;
  };

  /// It has at least one byte. `apply` needs `newer` aligned to 4 bytes.
  struct Tensor {
    const char* older;
    char* newer;
    long long bytes;
    long long first_tile;
  };

  Action action = Action::checksum;
  const Tensor* tensors = nullptr;
  long long tensor_count = 0;
  long long first_tile = 0;
  long long end_tile = 0;
  /// For each slot, the newer version's sum and then the older's. They start as zeros.
  Word* sums = nullptr;
  /// For each tile. They start as zeros, also for `encode`.
  unsigned* counts = nullptr;
  /// For each tile and for the end, how many records come before it.
  const long long* starts = nullptr;
  /// Those of `first_tile` come first.
  unsigned* records = nullptr;
  unsigned long long seed = 0;
  Word row_keys[rows]{};  // NOLINT(modernize-avoid-c-arrays)
};

namespace delta {

using Word = Delta::Word;
constexpr unsigned row_bytes = Delta::lanes * sizeof(Word);
constexpr unsigned band_bytes = Delta::rows * row_bytes;
static_assert(Delta::strands / Delta::lanes * band_bytes == Delta::tile_bytes);

/// The key with that number, by SplitMix64.
TENSORSHM_SHARED Word key_of(unsigned long long seed, long long number) {
  const auto mixed = [&](unsigned long long step) {
    unsigned long long it = seed + step * 0x9e3779b97f4a7c15ULL;
    it = (it ^ (it >> 30)) * 0xbf58476d1ce4e5b9ULL;
    it = (it ^ (it >> 27)) * 0x94d049bb133111ebULL;
    return it ^ (it >> 31);
  };
  return {mixed(2 * number), mixed(2 * number + 1)};
}

/// A term of NH, the universal hash of UMAC. A checksum is NH of the strands' NH, so any two
/// contents get the same one for only about one seed in 2^62.
TENSORSHM_SHARED void absorb(Word& sum, Word word, Word key) {
  const unsigned long long left = word.low + key.low;
  const unsigned long long right = word.high + key.high;
  sum.low += left * right;
  sum.high += high_product(left, right);
}

/// How many of the word's eight units differ.
TENSORSHM_SHARED unsigned changed_units(Word older, Word newer) {
  const auto marks = [](unsigned long long bits) {
    constexpr unsigned long long tops = 0x8000800080008000ULL;
    return ((((bits & ~tops) + ~tops) | bits) & tops) >> 15;
  };
  const unsigned long long both = marks(older.low ^ newer.low) + marks(older.high ^ newer.high);
  return static_cast<unsigned>(both * 0x0001000100010001ULL >> 48);
}

struct Tile {
  long long number;
  const char* older;
  char* newer;
  unsigned bytes;
};

TENSORSHM_SHARED Tile tile_of(const Delta& job, long long number) {
  long long index = 0;
  for (long long after = job.tensor_count; after - index > 1;) {
    const long long middle = (index + after) / 2;
    const bool is_behind = job.tensors[middle].first_tile <= number;
    index = is_behind ? middle : index;
    after = is_behind ? after : middle;
  }
  const Delta::Tensor tensor = job.tensors[index];
  const long long offset = (number - tensor.first_tile) * Delta::tile_bytes;
  const long long left = tensor.bytes - offset;
  return {number, tensor.older + offset, tensor.newer + offset,
          left < Delta::tile_bytes ? static_cast<unsigned>(left) : Delta::tile_bytes};
}

TENSORSHM_SHARED bool is_aligned(const char* data) {
  return reinterpret_cast<unsigned long long>(data) % sizeof(Word) == 0;
}

/// What lies past the tile's end reads as zeros. A `Plain` word is known to be whole and aligned.
template <bool Plain>
TENSORSHM_SHARED Word load(const char* data, unsigned at, unsigned end) {
  if (Plain || (at + sizeof(Word) <= end && is_aligned(data))) {
    return *reinterpret_cast<const Word*>(data + at);
  }
  Word word{0, 0};
  for (unsigned i = 0; i < sizeof(Word) && at + i < end; ++i) {
    const unsigned long long byte = static_cast<unsigned char>(data[at + i]);
    word.low |= i < 8 ? byte << 8 * i : 0;
    word.high |= i < 8 ? 0 : byte << 8 * (i - 8);
  }
  return word;
}

TENSORSHM_SHARED unsigned offset_of(unsigned strand) {
  return strand / Delta::lanes * band_bytes + strand % Delta::lanes * unsigned{sizeof(Word)};
}

struct Totals {
  Word newer{0, 0};
  Word older{0, 0};
};

// NOLINTBEGIN(modernize-avoid-c-arrays)
template <unsigned Width, bool Plain, bool Compares>
TENSORSHM_SHARED void survey(const Delta& job, Tile tile, unsigned strand, Totals& totals) {
  Totals sums[Width];
  unsigned changed = 0;
  TENSORSHM_UNROLL(Plain ? 4 : 1)
  for (unsigned row = 0; row < Delta::rows; ++row) {
    for (unsigned i = 0; i < Width; ++i) {
      const unsigned at = offset_of(strand) + row * row_bytes + i * unsigned{sizeof(Word)};
      const Word newer = load<Plain>(tile.newer, at, tile.bytes);
      absorb(sums[i].newer, newer, job.row_keys[row]);
      if constexpr (Compares) {
        const Word older = load<Plain>(tile.older, at, tile.bytes);
        absorb(sums[i].older, older, job.row_keys[row]);
        changed += changed_units(older, newer);
      }
    }
  }
  for (unsigned i = 0; i < Width; ++i) {
    const Word key = key_of(job.seed, Delta::rows + tile.number * Delta::strands + strand + i);
    absorb(totals.newer, sums[i].newer, key);
    if constexpr (Compares) absorb(totals.older, sums[i].older, key);
  }
  if (changed != 0) add_atomically(job.counts[tile.number], changed);
}

/// Where a tile's records go, and how many it has.
struct Room {
  unsigned* records;
  unsigned count;
  bool is_raw;
};

TENSORSHM_SHARED Room room_of(const Delta& job, Tile tile) {
  const long long start = job.starts[tile.number];
  const auto count = static_cast<unsigned>(job.starts[tile.number + 1] - start);
  return {job.records + (start - job.starts[job.first_tile]), count, 4 * count >= tile.bytes};
}

// A tensor may have changed since it was compared, so every write is held to the tile's room.
TENSORSHM_SHARED void write_records(Room room, unsigned& next, unsigned unit,
                                    unsigned long long older, unsigned long long newer) {
  for (unsigned long long bits = older ^ newer; bits != 0; bits >>= 16, newer >>= 16, ++unit) {
    if ((bits & 0xffff) != 0 && next < room.count) {
      room.records[next++] = unit << 16 | static_cast<unsigned>(newer & 0xffff);
    }
  }
}

template <unsigned Width, bool Plain>
TENSORSHM_SHARED void encode(const Delta& job, Tile tile, unsigned strand, Room room) {
  // Each batch of words takes its place in the list at once.
  constexpr unsigned batch = !Plain ? 1 : Width == 1 ? 4 : Width;
  const auto place = [&](unsigned word) {
    return offset_of(strand) + word / Width * row_bytes + word % Width * unsigned{sizeof(Word)};
  };
  for (unsigned first = 0; first < Delta::rows * Width; first += batch) {
    Word older[batch];
    Word newer[batch];
    unsigned changed = 0;
    TENSORSHM_UNROLL(batch)
    for (unsigned i = 0; i < batch; ++i) {
      older[i] = load<Plain>(tile.older, place(first + i), tile.bytes);
      newer[i] = load<Plain>(tile.newer, place(first + i), tile.bytes);
      changed += changed_units(older[i], newer[i]);
    }
    if (changed == 0) continue;
    unsigned next = add_atomically(job.counts[tile.number], changed);
    TENSORSHM_UNROLL(batch)
    for (unsigned i = 0; i < batch; ++i) {
      write_records(room, next, place(first + i) / 2, older[i].low, newer[i].low);
      write_records(room, next, place(first + i) / 2 + 4, older[i].high, newer[i].high);
    }
  }
}
// NOLINTEND(modernize-avoid-c-arrays)

template <unsigned Width>
TENSORSHM_SHARED void encode_raw(Tile tile, unsigned strand, Room room) {
  for (unsigned first = strand; 4 * first < room.count; first += Delta::strands) {
    for (unsigned word = first; word < first + Width; ++word) {
      const Word bits = load<false>(tile.newer, word * unsigned{sizeof(Word)}, tile.bytes);
      for (unsigned i = 0; i < 4 && 4 * word + i < room.count; ++i) {
        room.records[4 * word + i] =
            static_cast<unsigned>((i < 2 ? bits.low : bits.high) >> i % 2 * 32);
      }
    }
  }
}

/// It leaves out what would lie past the tile's end.
template <class T>
TENSORSHM_SHARED void store(Tile tile, unsigned at, T value) {
  if (at + sizeof(T) <= tile.bytes) {
    *reinterpret_cast<T*>(tile.newer + at) = value;
    return;
  }
  for (; at < tile.bytes; ++at, value >>= 8) tile.newer[at] = static_cast<char>(value);
}

template <unsigned Width>
TENSORSHM_SHARED void apply(Tile tile, unsigned strand, Room room) {
  for (unsigned first = strand; first < room.count; first += Delta::strands) {
    for (unsigned i = first; i < first + Width && i < room.count; ++i) {
      const unsigned record = room.records[i];
      room.is_raw ? store(tile, 4 * i, record)
                  : store(tile, (record >> 16) * 2, static_cast<unsigned short>(record));
    }
  }
}

template <unsigned Width, Delta::Action What>
TENSORSHM_SHARED void run_strands(const Delta& job, Tile tile, unsigned strand, Totals& totals) {
  const unsigned band = strand / Delta::lanes * band_bytes;
  const bool is_plain =
      band + band_bytes <= tile.bytes && is_aligned(tile.newer) && is_aligned(tile.older);
  if constexpr (What == Delta::Action::checksum || What == Delta::Action::compare) {
    constexpr bool compares = What == Delta::Action::compare;
    if (is_plain) return survey<Width, true, compares>(job, tile, strand, totals);
    if (band < tile.bytes) survey<Width, false, compares>(job, tile, strand, totals);
  } else if (const Room room = room_of(job, tile); room.count != 0) {
    if (What == Delta::Action::apply) return apply<Width>(tile, strand, room);
    if (room.is_raw) return encode_raw<Width>(tile, strand, room);
    if (is_plain) return encode<Width, true>(job, tile, strand, room);
    if (band < tile.bytes) encode<Width, false>(job, tile, strand, room);
  }
}

/// The share of one of `count` threads, which each take `Width` neighbouring strands at a time.
template <unsigned Width, Delta::Action What>
TENSORSHM_SHARED void run(const Delta& job, long long thread, long long count) {
  Totals totals;
  for (long long strand = job.first_tile * Delta::strands + thread * Width;
       strand < job.end_tile * Delta::strands; strand += count * Width) {
    run_strands<Width, What>(job, tile_of(job, strand / Delta::strands),
                             static_cast<unsigned>(strand % Delta::strands), totals);
  }
  if constexpr (What == Delta::Action::checksum || What == Delta::Action::compare) {
    Word* const slot = job.sums + thread % Delta::sum_slots * 2;
    add_atomically(slot[0].low, totals.newer.low);
    add_atomically(slot[0].high, totals.newer.high);
    add_atomically(slot[1].low, totals.older.low);
    add_atomically(slot[1].high, totals.older.high);
  }
}

#ifndef TENSORSHM_IN_KERNEL

inline void set_seed(Delta& job, unsigned long long seed) {
  job.seed = seed;
  for (unsigned row = 0; row < Delta::rows; ++row) job.row_keys[row] = key_of(seed, row);
}

/// A processor takes a whole band at a time, and so reads memory in order.
inline void run_on_host(const Delta& job) {
  using enum Delta::Action;
  switch (job.action) {
    case checksum:
      return run<Delta::lanes, checksum>(job, 0, 1);
    case compare:
      return run<Delta::lanes, compare>(job, 0, 1);
    case encode:
      return run<Delta::lanes, encode>(job, 0, 1);
    case apply:
      return run<Delta::lanes, apply>(job, 0, 1);
  }
}

#endif

}  // namespace delta
}  // namespace tensorshm
