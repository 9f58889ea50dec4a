#pragma once

namespace tensorshm {

struct Copy {
  char* to;
  const char* from;
  long long bytes;
};

/// The copies of one launch. They travel as its argument, which has room for 4 KiB.
struct CopyBatch {
  static constexpr int max_copies = 160;
  static constexpr int blocks_for_each = 8;

  int count;
  Copy copies[max_copies];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace tensorshm
