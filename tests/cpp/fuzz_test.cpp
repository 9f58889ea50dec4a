// A short, seeded run of the fuzz targets. `make fuzz` is the long one.

#include <gtest/gtest.h>

#include <random>

#include "core/manifest.hpp"
#include "fuzz/targets.hpp"

namespace tensorshm::test {
namespace {

void damage(std::string& input, std::mt19937& random) {
  constexpr std::string_view syntax = "0123456789-,:./\\[]{}()\"'";
  const std::size_t at = random() % input.size();
  switch (random() % 6) {
    case 0:
      input[at] = static_cast<char>(random());
      break;
    case 1:
      input[at] = syntax[random() % syntax.size()];
      break;
    case 2:
      input[at] = static_cast<char>(input[at] ^ 1 << random() % 8);
      break;
    case 3:
      input.insert(at, input.substr(random() % input.size(), random() % 24));
      break;
    case 4:
      input.erase(at, random() % 8);
      break;
    default:
      input.resize(at);
  }
}

class Parser : public testing::TestWithParam<std::size_t> {};

TEST_P(Parser, TakesItsSeedsAndKeepsItsPromisesOnDamagedOnes) {
  const fuzz::Target target = fuzz::all_targets().at(GetParam());
  const std::vector<std::string> seeds = target.seeds();
  for (const std::string& seed : seeds) ASSERT_NO_THROW(target.parse(seed)) << printable(seed);

  constexpr int rounds = 1000;
  int accepted = 0;
  std::mt19937 random(1);
  for (int round = 0; round < rounds; ++round) {
    std::string input = seeds[round % seeds.size()];
    do {
      damage(input, random);
    } while (!input.empty() && random() % 3 == 0);
    // With no spare room behind it, AddressSanitizer sees a read past its end.
    const std::vector<char> exact(input.begin(), input.end());
    const auto parse = [&] { target.parse({exact.data(), exact.size()}); };
    ASSERT_NO_THROW(accepted += fuzz::accepts(parse) ? 1 : 0) << printable(input);
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, rounds);
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Parser, testing::Range<std::size_t>(0, fuzz::all_targets().size()),
                         [](const auto& it) { return fuzz::all_targets().at(it.param).name; });

// What the fuzzer has found.

TEST(Manifests, AMisalignedTensorOrAnImpossibleShapeIsRefused) {
  const auto decode = [](const Dims& shape, std::uint64_t offset) {
    Manifest manifest;
    manifest.summary.regions.push_back({.bytes = 4096, .segment_bytes = 4096});
    manifest.add("x", DType::float32, shape, Dims(shape.size(), 0), 0);
    manifest.set_offset(0, offset);
    manifest.sort_keys();
    return Manifest::decode(manifest.encode());
  };
  constexpr std::int64_t most = std::int64_t{1} << 58;
  EXPECT_EQ(decode({0, most}, 4).size(), 1);
  EXPECT_THROW(decode({1}, 2), FormatError);
  EXPECT_THROW(decode({0, most + 1}, 0), FormatError);
  EXPECT_THROW(decode({16, most}, 0), FormatError);
}

TEST(Manifests, ARawHandleToNoBytesIsRefused) {
  const auto decode = [](std::uint64_t bytes) {
    Manifest manifest;
    manifest.summary.regions.push_back(
        {.bytes = bytes, .segment_bytes = 4096, .raw = RawHandle{}, .has_token = true});
    return Manifest::decode_summary(manifest.encode());
  };
  EXPECT_EQ(decode(1).regions.at(0).segment_count(), 1);
  EXPECT_THROW(decode(0), FormatError);
}

TEST(Checkpoints, AShardNameThatNoFileCanHaveIsAFormatError) {
  const std::string index = R"({"weight_map": {"x": ")" + std::string(300, 's') + R"("}})";
  EXPECT_THROW(fuzz::index_target().parse(index), FormatError);
}

TEST(Checkpoints, ANulDoesNotHideTheRestOfAHeader) {
  using namespace std::string_view_literals;
  EXPECT_NO_THROW(fuzz::safetensors_target().parse("{} \n"));
  EXPECT_THROW(fuzz::safetensors_target().parse("{}\0hidden\n"sv), FormatError);
}

}  // namespace
}  // namespace tensorshm::test
