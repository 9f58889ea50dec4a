#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/client.hpp"
#include "memory/pool/core.hpp"
#include "store/version.hpp"

namespace tensorshm {

/// Where a tensor's memory came from, in the terms of a manifest.
struct MemoryOrigin {
  Region region;
  std::uint64_t offset = 0;
  std::optional<detail::PoolCore::Found> pool{};
  std::shared_ptr<MappedVersion> entry{};
  Id lender{};  ///< That entry, or the one that it has borrowed these bytes from.
};

/// Traces the tensors of one call to their pools, entries and raw allocations.
class OriginFinder {
 public:
  explicit OriginFinder(detail::Client& client) : client_(client) {}

  /// `view` has elements and no negative stride. Throws Unsupported if its memory cannot be shared.
  MemoryOrigin find(const TensorView& view);

 private:
  /// A tensor's bytes. Around one that lies in a pool are blocks that its lease does not protect.
  struct Span {
    const std::byte* begin;
    const std::byte* end;
    std::size_t position;
  };

  /// A version that is mapped here, with what has been found out about it.
  struct Candidate {
    std::shared_ptr<MappedVersion> version;
    std::optional<bool> named{};
    std::vector<Span> tensors{};  ///< By their start.
  };

  std::optional<MemoryOrigin> find_in_entries(const std::byte* begin, const std::byte* end,
                                              bool has_own_claim);
  static const Span* find_span(Candidate& candidate, const std::byte* begin, const std::byte* end);
  MemoryOrigin find_raw(const TensorView& view, std::uint64_t bytes);
  bool is_named(Candidate& candidate);

  detail::Client& client_;
  std::map<const MappedVersion*, Candidate> candidates_;
  std::map<RawHandle, Id> raw_ids_;
};

}  // namespace tensorshm
