#include "golden.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>

namespace tensorshm::test {

std::string to_hex(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

GoldenRecords expect_golden(const char* format, std::uint32_t version, const GoldenRecords& ours) {
  const std::string path = fmt::format("{}/{}-{}.txt", GOLDEN_FOLDER, format, version);
  if (std::getenv("TENSORSHM_WRITE_GOLDEN") != nullptr) {
    std::ofstream out(path);
    for (const auto& [name, bytes] : ours) out << name << ' ' << to_hex(bytes) << '\n';
  }
  GoldenRecords golden;
  std::ifstream in(path);
  for (std::string name, hex; in >> name >> hex;) {
    EXPECT_EQ(ours.contains(name) ? to_hex(ours.at(name)) : "gone", hex) << name << " in " << path;
    for (std::size_t at = 0; at < hex.size(); at += 2) {
      golden[name] += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
    }
  }
  for (const auto& [name, bytes] : ours) {
    EXPECT_TRUE(golden.contains(name)) << name << " is not in " << path;
  }
  return golden;
}

}  // namespace tensorshm::test
