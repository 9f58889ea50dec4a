#include <algorithm>

#include "core/fail.hpp"
#include "core/layout.hpp"
#include "core/text.hpp"
#include "formats/aliases.hpp"
#include "formats/checkpoint.hpp"
#include "formats/safetensors.hpp"
#include "memory/copy.hpp"
#include "os/atomic_file.hpp"
#include "store/entry.hpp"
#include "tensorshm/checkpoint.hpp"

namespace tensorshm {
namespace {

struct SavePlan {
  std::vector<formats::StoredTensor> tensors;
  std::vector<Piece> pieces;
  Metadata metadata;
};

SavePlan plan_save(const Entry& entry, const NamedViews& views) {
  const auto ties = find_ties(views);

  Metadata metadata = entry.metadata();
  for (const char* key :
       {formats::source_key, formats::stamp_key, formats::request_key, formats::share_key})
    metadata.erase(key);
  formats::AliasCandidates aliases{.pairs = {},
                                   .are_exact = metadata.erase(formats::guesses_key) == 0};
  SavePlan plan;
  std::vector<std::pair<std::size_t, const TensorView*>> written;
  for (std::size_t i = 0; i < views.size(); ++i) {
    const auto& [key, view] = views[i];
    // An alias cannot take the place of the user's own metadata, so then it is written in full.
    if (const auto own = metadata.find(key);
        ties[i] && key != "format" && key != "__metadata__" &&
        (own == metadata.end() || own->second == views[*ties[i]].first)) {
      aliases.pairs[key] = views[*ties[i]].first;
      continue;
    }
    written.emplace_back(plan.tensors.size(), &view);
    plan.tensors.push_back({key, {view.shape, view.dtype}, 0, checked_bytes(view)});
  }
  plan.metadata = formats::file_metadata(std::move(metadata), aliases,
                                         [&](auto key) { return entry.find(key).has_value(); });

  // The format allows no padding. With the widest types first, every tensor is aligned.
  std::ranges::sort(written, {}, [](const auto& item) {
    return std::pair(-static_cast<int>(element_bytes(item.second->dtype)), item.first);
  });
  std::uint64_t offset = 0;
  for (const auto& [position, view] : written) {
    formats::StoredTensor& tensor = plan.tensors[position];
    tensor.offset = std::exchange(offset, offset + tensor.bytes);
    if (tensor.bytes == 0) continue;
    plan.pieces.push_back(
        {{tensor.offset, tensor.bytes}, view, is_row_major(view->shape, view->strides)});
  }
  return plan;
}

}  // namespace

void save(const Store& store, std::string_view name, const std::filesystem::path& path) {
  for (const char* other : {".npy", ".npz", ".pt", ".pth"}) {
    if (path.extension() != other) continue;
    fail<InvalidArgument>("{} would be a safetensors file; end its name in .safetensors",
                          quote(path.native()));
  }
  const Entry entry = open_where_it_is(store, name);
  NamedViews views;
  for (std::size_t i = 0; i < entry.size(); ++i) {
    if (entry.key(i) != formats::pickle_key)
      views.emplace_back(entry.key(i), entry.tensor(i).view());
  }

  in_context([&] { return fmt::format("cannot save {} to {}", quote(name), quote(path.native())); },
             [&] {
               const SavePlan plan = plan_save(entry, views);
               const std::string header =
                   formats::write_safetensors_header(plan.tensors, plan.metadata);
               os::AtomicFile file(path);
               file.fd().write_at(0, std::as_bytes(std::span(header)));
               copy_to_host({}, plan.pieces, [&](std::uint64_t offset, auto bytes) {
                 file.fd().write_at(header.size() + offset, bytes);
               });
               file.commit();
             });
}

}  // namespace tensorshm
