#include "formats/checkpoint.hpp"

#include <array>
#include <map>
#include <unordered_map>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "formats/locate.hpp"
#include "formats/npy.hpp"
#include "formats/safetensors.hpp"
#include "formats/shard_index.hpp"

namespace tensorshm::formats {
namespace {

using namespace std::string_view_literals;

enum class FileKind { safetensors, npy, index };

// By content: in a hub cache, files may be reached under names with no extension.
FileKind sniff(const InputFile& file) {
  const std::string head = file.head(256);
  if (head.starts_with(npy_magic)) return FileKind::npy;
  // Eight bytes of length, which may look like anything else, and then a JSON object.
  const bool has_length = head.size() > 8 && head.compare(4, 4, "\0\0\0\0"sv) == 0;
  if (has_length && looks_like_json(head.substr(8))) return FileKind::safetensors;
  if (!has_length && looks_like_json(head)) return FileKind::index;
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> others{{
      {"version https://git-lfs", "it is a Git LFS pointer, not the data; run `git lfs pull`"},
      {"PK\x03\x04",
       "it is a zip archive, such as a torch.save pickle or an .npz; convert it to safetensors"},
      {"\x80", "it is a pickle, which can run code when it is read; convert it to safetensors"},
      {"GGUF", "it is a GGUF file; use the model's safetensors"},
      {"\x89HDF", "it is an HDF5 file; convert it to safetensors"},
      {"\x1F\x8B", "it is compressed with gzip; unpack it first"},
      {"<", "it is a web page, not the data; download it again"},
  }};
  for (const auto& [magic, cause] : others) {
    if (head.starts_with(magic)) file.reject(cause);
  }
  if (file.path().extension() == ".json") return FileKind::index;
  if (head.empty()) file.reject("it is empty; download or write it again");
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
    Metadata candidates = in_context([&] { return "cannot load " + quote(file.path().native()); },
                                     [&] { return take_alias_candidates(contents.metadata); });
    for (const auto& [alias, kept] : candidates) {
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
};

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
        shard = &shards_.emplace_back(open_shard(index.path().parent_path() / name));
      const StoredTensor* tensor = shard->find(key);
      if (tensor == nullptr) {
        shard->file.reject(fmt::format("it lacks {}, which the index puts there", quote(key)));
      }
      add(key, *tensor, *shard);
    }
  }

  const InputFile& open_shard(const std::filesystem::path& path) {
    try {
      return checkpoint_.files.emplace_back(path);
    } catch (const NotFound&) {
      std::error_code ignored;
      const bool has_single =
          std::filesystem::exists(path.parent_path() / "model.safetensors", ignored);
      fail<FormatError>("the shard {} is missing; download the whole checkpoint{}",
                        quote(path.native()),
                        has_single ? ", or if the index is stale, load model.safetensors" : "");
    } catch (const InvalidArgument& error) {
      // The path is the checkpoint's doing, and not the caller's.
      fail<FormatError>("a shard's name is unusable: {}", error.what());
    }
  }

  void finish() {
    for (Shard& shard : shards_) {
      for (const auto& [alias, tensor] : shard.aliases) {
        if (!file_of_.contains(alias) && first_.contains(tensor)) add(alias, *tensor, shard);
      }
      checkpoint_.metadata.merge(shard.contents.metadata);
    }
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
  }

  Checkpoint& checkpoint_;
  std::deque<Shard> shards_;
  std::unordered_map<std::string, const InputFile*> file_of_;
  std::unordered_map<const StoredTensor*, std::size_t> first_;
};

// FNV-1a: stamps are compared between releases, so the hash must not be the standard library's.
std::string stamp_of(const std::deque<InputFile>& files) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const InputFile& file : files) {
    for (const char byte : fmt::format("{} {}\n", file.path().native(), file.stamp())) {
      hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
    }
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace

Checkpoint::~Checkpoint() = default;

Checkpoint::Checkpoint(const std::filesystem::path& given) {
  const std::vector<std::filesystem::path> paths = locate(given);
  Assembler assembler(*this);
  if (paths.size() > 1) {
    for (const auto& path : paths) assembler.add_whole(assembler.open_shard(path));
  } else if (const InputFile& file = files.emplace_back(paths[0]); sniff(file) == FileKind::index) {
    assembler.add_indexed(file);
  } else {
    assembler.add_whole(file);
  }
  assembler.finish();
  metadata[source_key] = printable((paths.size() > 1 ? paths[0].parent_path() : paths[0]).native());
  metadata[stamp_key] = stamp_of(files);
}

}  // namespace tensorshm::formats
