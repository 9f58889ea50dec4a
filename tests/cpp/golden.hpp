#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

// The records in tests/golden. A released one never changes: another format needs another version
// number, and so another file. With TENSORSHM_WRITE_GOLDEN=1 the tests write the files.

namespace tensorshm::test {

/// In a file, each is a line: a name, a space, and the bytes in hexadecimal.
using GoldenRecords = std::map<std::string, std::string>;

std::string to_hex(std::string_view bytes);

/// Returns the file's records.
GoldenRecords expect_golden(const char* format, std::uint32_t version, const GoldenRecords& ours);

}  // namespace tensorshm::test
