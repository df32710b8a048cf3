// The tensors of a folder of safetensors files, mapped into memory and read only on demand.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/files.h"

namespace anyfp4::core {

struct Tensor {
  std::string name;
  std::string dtype;  // as safetensors spells it
  std::vector<int64_t> shape;
  int64_t elements = 0;
  int64_t bytes = 0;
  const uint8_t* data = nullptr;  // may be unaligned
  const MappedFile* file = nullptr;

  // Of a BF16, F16 or F32 tensor: `count` elements, `step` apart.
  std::vector<float> floats(int64_t first, int64_t count, int64_t step = 1) const;

  bool is_float() const { return dtype == "BF16" || dtype == "F16" || dtype == "F32"; }
  std::string description() const;  // "U8 [128, 64]"
};

template <typename... Args>
[[noreturn]] void refuse(const Tensor& tensor, fmt::format_string<Args...> text, Args&&... args) {
  refuse(tensor.file->path(), "{}: {}", tensor.name,
         fmt::format(text, std::forward<Args>(args)...));
}

class Tensors {
 public:
  // Reads the shards that model.safetensors.index.json names, or else all that there are. The index
  // decides: a copy of a tensor in another shard than its own is passed over.
  explicit Tensors(const std::filesystem::path& folder);
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;
  ~Tensors() = default;

  static bool any_in(const std::filesystem::path& folder);

  const Tensor* find(const std::string& name) const;
  const std::map<std::string, Tensor>& all() const { return tensors_; }
  const std::deque<MappedFile>& files() const { return files_; }

  // The names of some, under those of their files within the folder.
  Report by_file(const std::function<bool(const Tensor&)>& wanted) const;

 private:
  void add_tensors_of(const MappedFile& file,
                      const std::function<bool(const std::string&)>& is_stale);

  std::filesystem::path folder_;
  std::deque<MappedFile> files_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace anyfp4::core
