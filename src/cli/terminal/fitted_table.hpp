#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tensorshm::cli {

/// The columns that `text` takes once it is made safe for a terminal.
std::size_t display_width(std::string_view text);

/// `text` made safe for a terminal, and cut to `columns` with "..." if it is wider.
std::string fit_text(std::string_view text, std::size_t columns);

/// A table for a screen of any size. Its cells may be users' text.
struct FittedTable {
  enum class Kind : std::uint8_t {
    name,    ///< If it is too long, it loses its middle: names often differ only at the end.
    text,    ///< It loses its end.
    number,  ///< It is aligned right, and never cut.
  };
  struct Column {
    std::string title;
    Kind kind = Kind::number;
    /// A narrow screen loses the columns with the highest first. Those with 0 stay.
    int spare = 0;
  };

  /// The titles and the rows, in `most_lines` lines of `width` at most. If not all rows fit, the
  /// last line counts the others.
  std::vector<std::string> lines(std::size_t width, std::size_t most_lines) const;

  std::vector<Column> columns;
  std::vector<std::vector<std::string>> rows{};
};

}  // namespace tensorshm::cli
