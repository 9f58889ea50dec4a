#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tensorshm/store.hpp"

namespace tensorshm::cli {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

/// In columns, with the users' text made safe for a terminal.
void print_table(const std::vector<Row>& rows);

void print_json(const Json& document);

/// An object made in linear time; Json's own insertion searches every key.
Json to_json(const Metadata& metadata);

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// The items joined, or "-" if there are none.
std::string or_dash(const std::vector<std::string>& items, std::string_view separator = ", ");

/// Without its arguments, which may be secret.
std::string program_of(std::string_view command);

/// "1234 (python)".
std::string describe_process(std::int32_t pid, std::string_view command);
std::string describe_processes(const std::vector<Holder>& holders);

void print_error(const std::exception& error);

}  // namespace tensorshm::cli
