// Tables and progress for a terminal.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace anyfp4::cli {

// Escapes control characters: names come from files, and must not drive the terminal.
std::string printable(std::string_view text);

std::string format_bytes(int64_t bytes);

// "4096x1024", or "128 experts, top-8, H 2048, I 768", from a layer's description.
std::string format_shape(const core::Report& layer);

// "nvfp4", or "nvfp4/32" where the block isn't the usual one.
std::string format_format(const core::Report& layer);

using Row = std::vector<std::string>;

// The first row is the heading. Columns from `first_number` on are aligned right.
void print_table(const std::vector<Row>& rows, size_t first_number);

// A line on stderr that each update overwrites. Silent unless that is a terminal.
class Progress {
 public:
  explicit Progress(size_t total) : total_(total) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void start(std::string_view item);

 private:
  size_t total_;
  size_t started_ = 0;
};

}  // namespace anyfp4::cli
