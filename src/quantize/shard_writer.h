// Writes one safetensors file. Tensors are declared first, and then filled in any order.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/output_file.h"

namespace anyfp4::core {

class ShardWriter {
 public:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    int64_t bytes = 0;
  };
  using Entries = std::map<std::string, Entry>;

  ShardWriter(const std::filesystem::path& path, const Entries& entries);

  // Follows what the tensor has been given so far.
  void append(const std::string& name, std::span<const uint8_t> bytes);

  // Instead of any append(). The file gets its whole size, and takes no room.
  void fill_with_zeros() const;

  void finish() const { file_.sync(); }

 private:
  OutputFile file_;
  std::map<std::string, int64_t> next_;  // where in the file
  int64_t data_end_ = 0;                 // 0 if there is no data
};

}  // namespace anyfp4::core
