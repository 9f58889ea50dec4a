#include <fmt/ranges.h>

#include "cli/commands/commands.hpp"
#include "cli/commands/statistics.hpp"
#include "cli/terminal/output.hpp"
#include "core/text.hpp"
#include "formats/checkpoint.hpp"
#include "formats/json.hpp"
#include "ipc/handles.hpp"
#include "store/entry.hpp"

namespace tensorshm::cli {
namespace {

/// Each alias that `load` had to guess, with the key that it was taken to stand for.
Metadata guessed_aliases(const Entry& entry) {
  const auto found = entry.metadata().find(formats::guesses_key);
  try {
    return found != entry.metadata().end() ? formats::string_members(found->second) : Metadata();
  } catch (const FormatError&) {
    return {};  // Somebody else's text is under that key.
  }
}

Json describe_tensor(const std::string& key, const Tensor& tensor, const Metadata& guesses) {
  const TensorView view = tensor.view();
  Json document = {{"key", key},
                   {"dtype", to_string(view.dtype)},
                   {"shape", view.shape},
                   {"strides", view.strides},
                   {"device", to_string(view.device)},
                   {"nbytes", tensor.nbytes()}};
  if (guesses.contains(key)) document["guessed_alias_of"] = guesses.at(key);
  return document;
}

std::string as_text(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_null()) return "-";
  if (value.is_number_float()) return fmt::format("{:.8g}", value.get<double>());
  if (!value.is_array()) return value.dump();
  std::vector<std::string> items;
  for (const Json& item : value) items.push_back(as_text(item));
  return fmt::format("[{}]", fmt::join(items, ", "));
}

void show_tensor(const std::string& key, const Tensor& tensor, const Metadata& guesses, bool json) {
  Json document = describe_tensor(key, tensor, guesses);
  document.update(summarize(tensor));
  if (json) return print_json(document);
  std::vector<Row> rows;
  for (const auto& field : document.items()) rows.push_back({field.key(), as_text(field.value())});
  print_table(rows);
}

void show_entry_as_json(const Entry& entry) {
  const Metadata guesses = guessed_aliases(entry);
  Json tensors = Json::array();
  for (std::size_t i = 0; i < entry.size(); ++i) {
    tensors.push_back(describe_tensor(std::string(entry.key(i)), entry.tensor(i), guesses));
  }
  print_json({{"name", entry.name()},
              {"version", entry.version()},
              {"nbytes", entry.nbytes()},
              {"metadata", to_json(entry.metadata())},
              {"tensors", tensors}});
}

void show_entry(const Entry& entry) {
  fmt::print("{} version {}: {} tensor{}, {}\n", quote(entry.name()), entry.version(), entry.size(),
             entry.size() == 1 ? "" : "s", format_bytes(entry.nbytes()));
  for (const auto& [key, value] : entry.metadata()) {
    fmt::print("  {}: {}\n", quote(key), quote(value));
  }
  std::vector<Row> rows{{"KEY", "DTYPE", "SHAPE", "SIZE", "DEVICE"}};
  const Metadata guesses = guessed_aliases(entry);
  if (!guesses.empty()) rows[0].emplace_back("NOTE");
  for (std::size_t i = 0; i < entry.size(); ++i) {
    const Tensor tensor = entry.tensor(i);
    rows.push_back({std::string(entry.key(i)), std::string(to_string(tensor.dtype())),
                    format_dims(tensor.shape()), format_bytes(tensor.nbytes()),
                    to_string(tensor.device())});
    if (const auto guess = guesses.find(std::string(entry.key(i))); guess != guesses.end())
      rows.back().push_back("guessed alias of " + quote(guess->second));
  }
  print_table(rows);
}

Tensor open_named(const Arguments& arguments) {
  const ipc::Handle handle = ipc::read_named(arguments.shm_name);
  TensorSpec spec{arguments.shape, parse_dtype(arguments.dtype)};
  if (spec.shape.empty()) {
    const std::size_t count = ipc::allocation_bytes(handle.raw) / element_bytes(spec.dtype);
    spec.shape = {static_cast<std::int64_t>(count)};
  }
  return ipc::open(handle, spec);
}

}  // namespace

int run_show(const Arguments& arguments) {
  if (!arguments.dtype.empty()) {
    show_tensor(arguments.shm_name, open_named(arguments), {}, arguments.json);
    return 0;
  }
  const Entry entry = open_where_it_is(connect_to_find(arguments, arguments.name), arguments.name);
  if (arguments.tensor) {
    show_tensor(*arguments.tensor, entry[*arguments.tensor], guessed_aliases(entry),
                arguments.json);
  } else if (arguments.json) {
    show_entry_as_json(entry);
  } else {
    show_entry(entry);
  }
  return 0;
}

}  // namespace tensorshm::cli
