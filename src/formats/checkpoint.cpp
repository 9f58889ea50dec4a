#include "formats/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/text.hpp"
#include "formats/aliases.hpp"
#include "formats/json.hpp"
#include "formats/locate.hpp"
#include "formats/npy.hpp"
#include "formats/safetensors.hpp"
#include "formats/shard_index.hpp"

namespace tensorshm::formats {
namespace {

using namespace std::string_view_literals;

enum class FileKind { safetensors, npy, index };

/// A pickle or a zip archive, under a name that PyTorch's or NumPy's files have.
bool is_foreign(const InputFile& file) {
  const std::string head = file.head(9);
  const bool is_safetensors = head.ends_with("\0\0\0\0{"sv);
  const std::string extension = file.path().extension();
  // PyTorch's own tutorials call such a file "checkpoint.pth.tar".
  return (std::ranges::count(foreign_extensions, extension) != 0 || extension == ".tar") &&
         !is_safetensors && (head.starts_with("PK\x03\x04") || head.starts_with('\x80'));
}

// By content: in a hub cache, files may be reached under names with no extension.
FileKind sniff(const InputFile& file) {
  const std::string head = file.head(256);
  if (head.empty()) file.reject("it is empty; download or write it again");
  if (head.starts_with(npy_magic)) return FileKind::npy;
  // Eight bytes of length, which may look like anything else, and then a JSON object.
  const bool has_length = head.size() > 8 && head.compare(4, 4, "\0\0\0\0"sv) == 0;
  if (has_length && looks_like_json(head.substr(8))) return FileKind::safetensors;
  if (!has_length && looks_like_json(head)) return FileKind::index;
  if (is_foreign(file)) {
    file.reject(
        "it is a pickle or a zip archive, which takes PyTorch or NumPy to read; load it from "
        "Python, or convert it to safetensors");
  }
  // An ONNX file has no magic, but starts with two fields: its version, and its producer's name.
  if (file.path().extension() == ".onnx" ||
      (!has_length && head.size() > 8 && head[0] == '\x08' && head[2] == '\x12')) {
    if (!head.starts_with("version https://git-lfs"))
      file.reject("it is an ONNX file; use the model's safetensors");
  }
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> others{{
      {"version https://git-lfs", "it is a Git LFS pointer, not the data; run `git lfs pull`"},
      {"PK\x03\x04",
       "it is a zip archive; if torch.save or NumPy wrote it, end its name in .pt or .npz"},
      {"\x80", "it is a pickle; if torch.save wrote it, end its name in .pt"},
      {"GGUF", "it is a GGUF file; use the model's safetensors"},
      {"\x89HDF", "it is an HDF5 file; convert it to safetensors"},
      {"\x1F\x8B", "it is compressed with gzip; unpack it first"},
      {"<", "it is a web page, not the data; download it again"},
  }};
  for (const auto& [magic, cause] : others) {
    if (head.starts_with(magic)) file.reject(cause);
  }
  if (file.path().extension() == ".json") return FileKind::index;
  if (head.size() <= 8) file.reject("it is truncated; download or write it again");
  return FileKind::safetensors;
}

/// A file's tensors by key, its aliases among them.
struct Shard {
  explicit Shard(const InputFile& input) : file(input) {
    const FileKind kind = sniff(file);
    if (kind == FileKind::index) file.reject("it is JSON text, where tensors should be");
    contents = kind == FileKind::npy ? read_npy(file) : read_safetensors(file);
    for (const StoredTensor& tensor : contents.tensors) by_key.emplace(tensor.key, &tensor);
    const AliasCandidates candidates =
        in_context([&] { return "cannot load " + quote(file.path().native()); },
                   [&] { return take_alias_candidates(contents.metadata); });
    aliases_are_exact = candidates.are_exact;
    for (const auto& [alias, kept] : candidates.pairs) {
      const auto target = by_key.find(kept);
      if (target != by_key.end() && !by_key.contains(alias)) aliases.emplace(alias, target->second);
    }
  }

  const StoredTensor* find(const std::string& key) const {
    if (const auto own = by_key.find(key); own != by_key.end()) return own->second;
    const auto alias = aliases.find(key);
    return alias == aliases.end() ? nullptr : alias->second;
  }

  const InputFile& file;
  FileContents contents;
  std::unordered_map<std::string_view, const StoredTensor*> by_key;
  std::map<std::string, const StoredTensor*> aliases;
  bool aliases_are_exact = false;
};

const InputFile& open_shard(const std::filesystem::path& path, std::deque<InputFile>& files) {
  try {
    return files.emplace_back(path);
  } catch (const NotFound&) {
    fail<FormatError>("the shard {} is missing; download the whole checkpoint",
                      quote(path.native()));
  } catch (const InvalidArgument& error) {
    // The path is the checkpoint's doing, and not the caller's.
    fail<FormatError>("a shard's name is unusable: {}", error.what());
  }
}

class Assembler {
 public:
  explicit Assembler(Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  void add_whole(const InputFile& file) {
    const Shard& shard = shards_.emplace_back(file);
    for (const StoredTensor& tensor : shard.contents.tensors) add(tensor.key, tensor, shard);
  }

  void add_indexed(const InputFile& index) {
    std::map<std::string, const Shard*> opened;
    for (const auto& [key, name] : read_shard_index(index)) {
      const Shard*& shard = opened[name];
      if (shard == nullptr)
        shard =
            &shards_.emplace_back(open_shard(index.path().parent_path() / name, checkpoint_.files));
      const StoredTensor* tensor = shard->find(key);
      if (tensor == nullptr) {
        shard->file.reject(fmt::format("it lacks {}, which the index puts there", quote(key)));
      }
      add(key, *tensor, *shard);
    }
  }

  void finish() {
    for (Shard& shard : shards_) {
      for (const auto& [alias, tensor] : shard.aliases) {
        if (!file_of_.contains(alias) && first_.contains(tensor)) add(alias, *tensor, shard);
      }
      checkpoint_.metadata.merge(shard.contents.metadata);
    }
    checkpoint_.metadata.erase(guesses_key);
    if (!guesses_.empty()) checkpoint_.metadata[guesses_key] = json_object(guesses_);
  }

 private:
  void add(const std::string& key, const StoredTensor& tensor, const Shard& shard) {
    if (const auto [other, is_new] = file_of_.emplace(key, &shard.file); !is_new) {
      shard.file.reject(fmt::format("tensor {} is given by {} already", quote(key),
                                    quote(other->second->path().filename().native())));
    }
    const auto [first, is_first] = first_.emplace(&tensor, checkpoint_.items.size());
    checkpoint_.items.push_back(
        {tensor, &shard.file, is_first ? std::nullopt : std::optional(first->second)});
    checkpoint_.items.back().tensor.key = key;
    if (key != tensor.key && !shard.aliases_are_exact) guesses_[key] = tensor.key;
  }

  Checkpoint& checkpoint_;
  std::deque<Shard> shards_;
  Metadata guesses_;
  std::unordered_map<std::string, const InputFile*> file_of_;
  std::unordered_map<const StoredTensor*, std::size_t> first_;
};

std::string stamp_of(const std::deque<InputFile>& files, bool strict = false) {
  std::string stamps;
  for (const InputFile& file : files) {
    stamps +=
        fmt::format("{} {}\n", file.path().native(), strict ? file.strict_stamp() : file.stamp());
  }
  return fmt::format("{:016x}", stable_hash(stamps));
}

}  // namespace

Checkpoint::~Checkpoint() = default;

Checkpoint::Checkpoint(const std::filesystem::path& given) {
  const std::vector<std::filesystem::path> paths = locate(given);
  Assembler assembler(*this);
  if (paths.size() > 1) {
    for (const auto& path : paths) assembler.add_whole(open_shard(path, files));
  } else if (const InputFile& file = files.emplace_back(paths[0]); sniff(file) == FileKind::index) {
    assembler.add_indexed(file);
  } else {
    assembler.add_whole(file);
  }
  assembler.finish();
  metadata[source_key] = printable((paths.size() > 1 ? paths[0].parent_path() : paths[0]).native());
  metadata[stamp_key] = stamp_of(files);
  mark = "load:" + stamp_of(files, true);
}

std::optional<ForeignCheckpoint> find_foreign(const std::filesystem::path& given) {
  const std::vector<std::filesystem::path> paths = locate(given);
  if (paths.size() > 1) return std::nullopt;
  const std::filesystem::path& path = paths[0];
  ForeignCheckpoint checkpoint;
  std::deque<InputFile> files;
  if (is_foreign(files.emplace_back(path))) {
    checkpoint.files[path];
  } else if (sniff(files.front()) == FileKind::index) {
    for (auto& [key, shard] : read_shard_index(files.front()))
      checkpoint.files[path.parent_path() / shard].push_back(std::move(key));
    for (const auto& [shard, keys] : checkpoint.files) {
      if (is_foreign(open_shard(shard, files))) continue;
      sniff(files.back());  // It names the cause, if this is a damaged one among foreign shards.
      return std::nullopt;
    }
  }
  if (checkpoint.files.empty()) return std::nullopt;
  checkpoint.metadata = {{source_key, printable(path.native())}, {stamp_key, stamp_of(files)}};
  return checkpoint;
}

}  // namespace tensorshm::formats
