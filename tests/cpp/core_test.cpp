#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "backend/gather.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "core/text.hpp"

namespace tensorshm::test {
namespace {

constexpr Placement test_gpu{DeviceKind::cuda, {1}, 2 << 20};

std::map<std::string, std::uint64_t> offsets_by_key(const Manifest& manifest) {
  std::map<std::string, std::uint64_t> offsets;
  for (std::size_t i = 0; i < manifest.size(); ++i) {
    offsets[std::string(manifest.key(i))] = manifest.row(i).offset;
  }
  return offsets;
}

/// The view's bytes in row-major order, one element at a time.
std::string gather_slowly(const TensorView& view) {
  const auto item = static_cast<std::int64_t>(element_bytes(view.dtype));
  std::string out;
  for (std::int64_t i = 0; out.size() < checked_bytes(view); ++i) {
    std::int64_t offset = 0;
    for (std::int64_t axis = std::ssize(view.shape) - 1, rest = i; axis >= 0; --axis) {
      offset += rest % view.shape[axis] * view.strides[axis];
      rest /= view.shape[axis];
    }
    out.append(static_cast<const char*>(view.data) + offset * item, item);
  }
  return out;
}

}  // namespace

TEST(DTypes, TheTableIsInEnumOrderAndEveryColumnLeadsBack) {
  for (std::size_t i = 0; i < all_dtypes().size(); ++i) {
    const DTypeInfo& row = all_dtypes()[i];
    EXPECT_EQ(static_cast<std::size_t>(row.dtype), i);
    EXPECT_EQ(parse_dtype(row.name), row.dtype);
    EXPECT_EQ(detail::from_code(row.code), row.dtype);
    EXPECT_EQ(row.code.bits * row.code.lanes, 8 * row.bytes);
  }
  EXPECT_THROW(parse_dtype("float"), InvalidArgument);
  EXPECT_THROW(detail::from_code({2, 32, 4}), Unsupported);
}

TEST(Devices, ParseWhatTheyPrint) {
  for (const char* text : {"cpu", "cuda", "cuda:12", "hip:0"}) {
    EXPECT_EQ(to_string(parse_device(text)), text);
  }
  for (const char* text : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"}) {
    EXPECT_THROW(parse_device(text), InvalidArgument) << text;
  }
}

TEST(Text, ControlCharactersAndStrayBytesAreSpelledOut) {
  EXPECT_EQ(printable("a\x1b[2J\xff\xc2\x9b\xe2\x82\xac"), "a\\x1b[2J\\xff\\u009b\xe2\x82\xac");
  for (const char* bad : {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82"}) {
    EXPECT_FALSE(is_utf8(bad));
  }
}

TEST(Layout, DoesNotDependOnTheOrderOfTheKeys) {
  const Dims small{3};
  const Dims large{1000};
  const std::vector<Slot> one{{"c", DType::float32, large, {}, test_gpu},
                              {"b", DType::uint8, small, {}, test_gpu},
                              {"a", DType::float32, large, {}, test_gpu, 0}};
  const std::vector<Slot> other{{"a", DType::float32, large, {}, test_gpu},
                                {"c", DType::float32, large, {}, test_gpu, 0},
                                {"b", DType::uint8, small, {}, test_gpu}};
  const std::map<std::string, std::uint64_t> expected{{"a", 0}, {"b", 4096}, {"c", 0}};
  EXPECT_EQ(offsets_by_key(lay_out(one)), expected);
  EXPECT_EQ(offsets_by_key(lay_out(other)), expected);
  EXPECT_EQ(lay_out(one).summary.nbytes, 4003);
  EXPECT_EQ(lay_out(one).summary.regions.at(0).bytes, 2 << 20);
}

TEST(Layout, KeepsDenseStridesAndReplacesOthers) {
  const Dims shape{2, 3, 4};
  EXPECT_EQ(stored_strides(shape, Dims{12, 1, 3}), (Dims{12, 1, 3}));
  for (const Dims& loose : {Dims{24, 8, 2}, Dims{0, 4, 1}, Dims{12, 4, -1}}) {
    EXPECT_EQ(stored_strides(shape, loose), (Dims{12, 4, 1}));
  }
  EXPECT_EQ(stored_strides(Dims{2, 1, 3}, Dims{1, -5, 2}), (Dims{1, 1, 2}));
}

TEST(Manifests, ADamagedOneIsRefusedOrStillStaysInsideItsRegions) {
  const Dims shape{7, 9};
  const std::vector<Slot> slots{{"x", DType::float32, shape, {}, {}},
                                {"y", DType::int16, shape, {}, {}}};
  const std::string whole = lay_out(slots).encode();
  EXPECT_EQ(Manifest::decode(whole).find("y"), 1);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(Manifest::decode(whole.substr(0, size)), FormatError);
  }
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    std::string damaged = whole;
    damaged[random() % damaged.size()] = static_cast<char>(random());
    try {
      const Manifest manifest = Manifest::decode(damaged);
      for (std::size_t i = 0; i < manifest.size(); ++i) {
        EXPECT_LE(manifest.row(i).offset,
                  manifest.summary.regions.at(manifest.row(i).region).bytes);
        manifest.find(manifest.key(i));
      }
    } catch (const Error& error) {
      EXPECT_TRUE(error.code() == ErrorCode::format || error.code() == ErrorCode::unsupported);
    }
  }
}

TEST(Manifests, ALaterFormatIsRefusedWithBothNumbers) {
  std::string bytes = lay_out({}).encode();
  bytes[8] = 9;
  try {
    Manifest::decode(bytes);
    FAIL();
  } catch (const Unsupported& error) {
    EXPECT_NE(std::strstr(error.what(), "format 9 and this library reads format 1"), nullptr);
  }
}

TEST(Gather, MatchesAnElementByElementCopyInAnyPieces) {
  std::mt19937 random(2);
  std::string memory(1 << 16, '\0');
  std::ranges::generate(memory, [&] { return static_cast<char>(random()); });
  for (int round = 0; round < 2000; ++round) {
    TensorView view{
        memory.data() + (1 << 15) + random() % 16, {}, all_dtypes()[random() % 16].dtype};
    view.shape.resize(random() % 5);
    std::ranges::generate(view.shape, [&] { return 1 + random() % 4; });
    view.strides = row_major_strides(view.shape);
    for (std::int64_t& stride : view.strides) {
      if (random() % 2 == 0) stride = static_cast<std::int64_t>(random() % 41) - 20;
    }
    const std::string expected = gather_slowly(view);
    std::string out(expected.size(), '\0');
    const auto bytes = std::as_writable_bytes(std::span(out));
    const std::size_t cut = random() % out.size();
    gather(plan_strided(view), 0, bytes.first(cut));
    gather(plan_strided(view), cut, bytes.subspan(cut));
    ASSERT_EQ(out, expected) << format_dims(view.shape) << format_dims(view.strides);
  }
}

}  // namespace tensorshm::test
