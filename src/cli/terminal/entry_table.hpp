#pragma once

#include "cli/terminal/output.hpp"
#include "store/listing.hpp"

namespace tensorshm::cli {

Json version_as_json(const ListedVersion& listed);

/// The titles first. The columns of tiers are there only if an entry is evictable or has a spare.
std::vector<Row> versions_as_rows(const std::vector<ListedVersion>& versions);

bool has_tiers(const std::vector<ListedVersion>& versions);
inline const Row tier_titles{"SPARE", "LAST USE", "EVICTIONS"};
/// An entry that is not evictable has "-" for its evictions.
Row tier_cells(const ListedVersion& listed);

/// "cuda:0", or "cpu (from cuda:0)" while it is evicted.
std::string describe_place(const EntryInfo& info);

}  // namespace tensorshm::cli
