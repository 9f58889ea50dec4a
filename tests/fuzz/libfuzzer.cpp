// fuzzer --target=NAME [--seeds=FOLDER] [libFuzzer's flags] [folders or files]
//
// It writes the target's seeds into FOLDER first. libFuzzer passes over flags with two dashes.

#include <fmt/format.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>

#include "fuzz/targets.hpp"

namespace {

tensorshm::fuzz::Target chosen{};

std::string_view flag_value(std::span<char*> arguments, std::string_view flag) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(flag)) return argument.substr(flag.size());
  }
  return {};
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::span arguments(*argv, static_cast<std::size_t>(*argc));
  std::string names;
  for (const auto& target : tensorshm::fuzz::all_targets()) {
    if (flag_value(arguments, "--target=") == target.name) chosen = target;
    names += fmt::format(" {}", target.name);
  }
  if (chosen.parse == nullptr) {
    fmt::print(stderr, "give --target= one of:{}\n", names);
    std::exit(2);
  }
  if (const std::filesystem::path folder = flag_value(arguments, "--seeds="); !folder.empty()) {
    std::filesystem::create_directories(folder);
    int number = 0;
    for (const std::string& seed : chosen.seeds()) {
      std::ofstream(folder / fmt::format("seed-{}", number++)) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tensorshm::fuzz::accepts([&] { chosen.parse({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
