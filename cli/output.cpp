#include "output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace anyfp4::cli {
namespace {

void overwrite_line(const std::string& text) {
  if (isatty(STDERR_FILENO) != 0) std::fputs(("\r\x1b[K" + text).c_str(), stderr);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  unsigned char previous = 0;
  for (const unsigned char byte : text) {
    // UTF-8 writes the second range of control characters as 0xC2 and then 0x80 to 0x9F.
    const bool control = byte < 0x20 || byte == 0x7F || (previous == 0xC2 && byte < 0xA0);
    if (control && byte >= 0x80) result.pop_back();
    result += control ? fmt::format("\\x{:02x}", byte) : std::string(1, static_cast<char>(byte));
    previous = byte;
  }
  return result;
}

std::string format_bytes(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) return fmt::format("{:.2f} GB", value / 1e9);
  return value >= 1e6 ? fmt::format("{:.1f} MB", value / 1e6)
                      : fmt::format("{:.1f} kB", value / 1e3);
}

std::string format_shape(const core::Report& layer) {
  const auto number = [&](const char* key) { return layer[key].get<int64_t>(); };
  if (layer["op"] == "linear") return fmt::format("{}x{}", number("outputs"), number("inputs"));
  return fmt::format("{} experts, top-{}, H {}, I {}", number("experts"), number("top_k"),
                     number("inputs"), number("intermediate"));
}

std::string format_format(const core::Report& layer) {
  const std::string format = layer["format"];
  return format == "nvfp4" && layer["block"] == 32 ? "nvfp4/32" : format;
}

void print_table(const std::vector<Row>& rows, size_t first_number) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], printable(row[i]).size());
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += i < first_number ? fmt::format("{:<{}}  ", printable(row[i]), widths[i])
                               : fmt::format("{:>{}}  ", printable(row[i]), widths[i]);
    }
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

Progress::~Progress() { overwrite_line(""); }

void Progress::start(std::string_view item) {
  overwrite_line(fmt::format("[{}/{}] {:.60}", ++started_, total_, printable(item)));
}

}  // namespace anyfp4::cli
