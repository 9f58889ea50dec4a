#include "formats/locate.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "os/fd.hpp"
#include "os/system_error.hpp"

namespace tensorshm::formats {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

fs::path hub_cache() {
  constexpr std::array<std::pair<const char*, const char*>, 5> places{{
      {"HF_HUB_CACHE", ""},
      {"HUGGINGFACE_HUB_CACHE", ""},
      {"HF_HOME", "/hub"},
      {"XDG_CACHE_HOME", "/huggingface/hub"},
      {"HOME", "/.cache/huggingface/hub"},
  }};
  for (const auto& [variable, below] : places) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    std::string path = std::string(value) + below;
    const char* home = std::getenv("HOME");
    if (path.starts_with("~/") && home != nullptr) path.replace(0, 1, home);
    return path;
  }
  return {};
}

/// For "owner/model" or "owner/model@revision".
std::optional<fs::path> find_snapshot(const std::string& id) {
  const std::size_t at = id.find('@');
  std::string repository = id.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : id.substr(at + 1);
  if (std::ranges::count(repository, '/') > 1 || id.find("..") != std::string::npos) return {};
  if (const std::size_t slash = repository.find('/'); slash != std::string::npos) {
    repository.replace(slash, 1, "--");
  }
  const fs::path root = hub_cache() / ("models--" + repository);
  std::string commit = os::read_small_file(root / "refs" / revision, 256);
  commit.erase(commit.find_last_not_of(" \r\n") + 1);
  const fs::path snapshot = root / "snapshots" / (commit.empty() ? revision : commit);
  std::error_code ignored;
  return fs::is_directory(snapshot, ignored) ? std::optional(snapshot) : std::nullopt;
}

bool may_be_hub_id(const fs::path& given) {
  const fs::path extension = given.extension();
  return given.is_relative() && !given.native().starts_with('.') &&
         std::ranges::count(given.native(), '/') <= 1 && extension != ".safetensors" &&
         extension != ".npy" && extension != ".json";
}

Names visible_names(const fs::path& folder) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    // Hidden files include the "._name" that macOS leaves beside each file.
    if (std::string name = at->path().filename(); !name.starts_with('.')) names.push_back(name);
  }
  if (error) os::throw_errno("list " + quote(folder.native()), error.value());
  std::ranges::sort(names);
  return names;
}

Names ending_in(const Names& names, std::string_view suffix) {
  Names found;
  for (const std::string& name : names) {
    if (name.ends_with(suffix)) found.push_back(name);
  }
  return found;
}

/// If the first name is "<stem>-00001-of-00003.safetensors", the names of that whole set.
std::optional<Names> numbered_set(const std::string& first) {
  constexpr std::string_view example = "-00001-of-00003.safetensors";
  if (first.size() < example.size()) return {};
  const std::string stem = first.substr(0, first.size() - example.size());
  const std::string tail = first.substr(stem.size());
  if (tail[0] != '-' || tail.substr(6, 4) != "-of-") return {};
  const long count = std::strtol(tail.substr(10, 5).c_str(), nullptr, 10);
  const long start = tail.starts_with("-00000") ? 0 : 1;
  Names names;
  for (long i = start; i < start + count; ++i) {
    names.push_back(fmt::format("{}-{:05}-of-{:05}.safetensors", stem, i, count));
  }
  return names;
}

Names choose_in(const fs::path& folder) {
  const Names names = visible_names(folder);
  const auto refuse = [&](const std::string& cause) {
    fail<FormatError>("cannot load the folder {}: {}", quote(folder.native()), cause);
  };
  for (const std::string_view suffix : {".safetensors.index.json", ".safetensors", ".npy"}) {
    Names found = ending_in(names, suffix);
    if (found.empty()) continue;
    if (const std::string usual = fmt::format("model{}", suffix);
        std::ranges::count(found, usual) != 0) {
      return {usual};
    }
    if (auto set = numbered_set(found[0]); set && std::ranges::includes(*set, found)) return *set;
    if (found.size() == 1) return found;
    refuse(fmt::format("it has several checkpoints, such as {} and {}; name one", quote(found[0]),
                       quote(found[1])));
  }
  for (const std::string_view suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
    if (const Names found = ending_in(names, suffix); !found.empty()) {
      refuse(
          fmt::format("it has only pickles, such as {}, which can run code when they are read; "
                      "convert them to safetensors",
                      quote(found[0])));
    }
  }
  fail<NotFound>("the folder {} has no .safetensors or .npy file", quote(folder.native()));
}

}  // namespace

std::vector<fs::path> locate(const fs::path& given) {
  if (given.empty() || given.native().find('\0') != std::string::npos) {
    fail<InvalidArgument>("{} is not a path", quote(given.native()));
  }
  std::error_code error;
  fs::path path = given;
  if (fs::symlink_status(given, error).type() == fs::file_type::not_found) {
    const std::optional<fs::path> snapshot = find_snapshot(given);
    if (!snapshot) {
      const std::string missing = "there is no " + quote(fs::absolute(given, error).native());
      if (!may_be_hub_id(given)) throw NotFound(missing);
      fail<NotFound>(
          "{}, and no model {} in the cache {}; fetch a hub model first, with `hf download`, and "
          "give the same owner/model",
          missing, quote(given.native()), quote(hub_cache().native()));
    }
    path = *snapshot;
  }
  // A file's own link is kept: in a hub cache, its shards lie beside the link.
  const bool is_folder = fs::is_directory(path, error);
  const fs::path parent = is_folder ? path : path.has_parent_path() ? path.parent_path() : ".";
  const fs::path folder = fs::canonical(parent, error);
  if (error) os::throw_errno("open " + quote(given.native()), error.value());
  if (!is_folder) return {folder / path.filename()};
  std::vector<fs::path> files;
  for (const std::string& name : choose_in(folder)) files.push_back(folder / name);
  return files;
}

}  // namespace tensorshm::formats
