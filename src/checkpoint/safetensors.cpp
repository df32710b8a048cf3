#include "checkpoint/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>

#include "base/paths.h"
#include "checkpoint/json_stream.h"
#include "checkpoint/limits.h"
#include "format/numbers.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;

using Type = Json::value_t;

// Zero for a type that we don't know, and so never read.
int64_t element_bytes(const std::string& dtype) {
  static const std::map<std::string, int64_t> sizes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
      {"BF16", 2}, {"F16", 2}, {"U16", 2}, {"I16", 2},     {"F32", 4},     {"U32", 4},
      {"I32", 4},  {"F64", 8}, {"U64", 8}, {"I64", 8}};
  const auto found = sizes.find(dtype);
  return found == sizes.end() ? 0 : found->second;
}

// What a header says of one tensor.
struct Entry {
  Tensor* tensor = nullptr;
  std::optional<std::vector<int64_t>> shape;
  std::optional<std::vector<int64_t>> offsets;

  void add(const JsonValue& value) {
    const std::string& field = value.path[1];
    const size_t depth = value.path.size();
    if (field == "dtype") {
      if (depth > 2 || !tensor->dtype.empty()) refuse(*tensor, "it must have one dtype");
      tensor->dtype = value.text;
    } else if (field == "shape" || field == "data_offsets") {
      auto& list = field == "shape" ? shape : offsets;
      if (depth == 2 && value.type == Type::array && !list) {
        list.emplace();
      } else if (depth == 3 && value.type == Type::number_unsigned && value.number <= INT64_MAX) {
        if (list->size() == kMostAxes)
          refuse(*tensor, "its {} has over {} entries", field, kMostAxes);
        list->push_back(static_cast<int64_t>(value.number));
      } else {
        refuse(*tensor, "its {} must be one list of non-negative integers", field);
      }
    }
  }
};

// Checks the entry, and fills in its tensor.
void finish(Entry& entry, std::string_view data) {
  Tensor& tensor = *entry.tensor;
  if (tensor.dtype.empty() || !entry.shape || !entry.offsets) {
    refuse(tensor, "it needs a dtype, a shape and data_offsets");
  }
  tensor.shape = std::move(*entry.shape);
  tensor.elements = 1;
  // Readers multiply some axes without the others, so an empty one excuses nothing.
  for (int64_t bound = 1; const int64_t size : tensor.shape) {
    if (size > INT64_MAX / 64 / bound) refuse(tensor, "its size overflows");
    bound *= std::max<int64_t>(size, 1);
    tensor.elements *= size;
  }
  const std::vector<int64_t>& offsets = *entry.offsets;
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    refuse(tensor, "its data_offsets are not a start and an end");
  }
  if (offsets[1] > std::ssize(data)) {
    refuse(tensor, "it ends {} bytes past the end of the file, which is truncated",
           offsets[1] - std::ssize(data));
  }
  const int64_t bytes = tensor.bytes = offsets[1] - offsets[0];
  const int64_t width = element_bytes(tensor.dtype);
  if (width != 0 && bytes != tensor.elements * width) {
    refuse(tensor, "{} needs {} bytes, but it has {}", tensor.description(),
           tensor.elements * width, bytes);
  }
  tensor.data = reinterpret_cast<const uint8_t*>(data.data()) + offsets[0];
}

std::string_view header_of(const MappedFile& file) {
  const std::string_view bytes = file.bytes();
  uint64_t size = 0;
  bytes.copy(reinterpret_cast<char*>(&size), sizeof(size));
  if (size > kMostHeaderBytes) {
    if (bytes.size() <= 8 || bytes[8] != '{') refuse(file.path(), "this is not a safetensors file");
    refuse(file.path(), "its header has {} bytes, and the limit is {}", size, kMostHeaderBytes);
  }
  if (8 + size > bytes.size()) refuse(file.path(), "the file is truncated within its header");
  return bytes.substr(8, size);
}

// Each tensor's name, and the shard that should have it.
struct Index {
  std::set<std::string, std::less<>> shards;
  std::vector<std::pair<std::string, const std::string*>> tensors;
};

Index read_index(const fs::path& path) {
  const MappedFile file(path, kMostIndexBytes);
  // Counting is far quicker than parsing.
  if (std::count(file.bytes().begin(), file.bytes().end(), ',') > kMostTensors) {
    refuse(path, "it lists over {} tensors", kMostTensors);
  }
  Index index;
  stream_json(file.bytes(), path, [&](const JsonValue& value) {
    if (value.path.size() != 2 || value.path[0] != "weight_map") return;
    auto shard = index.shards.find(value.text);
    if (shard == index.shards.end()) {
      if (value.text.empty() || value.text.find('\0') != std::string_view::npos) {
        refuse(path, "{}: its shard is not a file name", value.path[1]);
      }
      const fs::path relative = fs::path(value.text).lexically_normal();
      if (relative.is_absolute() || *relative.begin() == "..") {
        refuse(path, "the shard '{}' is outside the folder", relative.string());
      }
      shard = index.shards.emplace(value.text).first;
    }
    index.tensors.emplace_back(value.path[1], &*shard);
  });
  if (index.tensors.empty()) refuse(path, "there is no weight_map");
  return index;
}

std::set<fs::path> shards_in(const fs::path& folder) {
  std::set<fs::path> shards;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    // macOS leaves a "._" file of attributes beside each file that it copies.
    if (entry.path().extension() == ".safetensors" &&
        !entry.path().filename().string().starts_with("._")) {
      shards.insert(entry.path());
    }
  }
  if (error) refuse(folder, "can't be read: {}", error.message());
  return shards;
}

}  // namespace

std::vector<float> Tensor::floats(int64_t first, int64_t count, int64_t step) const {
  const Dtype type = dtype == "F32" ? Dtype::kFp32 : dtype == "F16" ? Dtype::kFp16 : Dtype::kBf16;
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t* element = data + (first + i * step) * bytes_of(type);
    if (type == Dtype::kFp32) {
      std::memcpy(&values[i], element, sizeof(float));
    } else {
      const auto bits = static_cast<uint16_t>(element[0] | element[1] << 8);
      values[i] = load_float(&bits, type, 0);
    }
  }
  return values;
}

std::string Tensor::description() const {
  return fmt::format("{} [{}]", dtype, fmt::join(shape, ", "));
}

bool Tensors::any_in(const fs::path& folder) { return !shards_in(folder).empty(); }

Tensors::Tensors(const fs::path& folder) {
  const fs::path index_path = path_in(folder, "model.safetensors.index.json");
  const Index index = fs::exists(index_path) ? read_index(index_path) : Index{};
  for (const std::string& shard : index.shards) {
    files_.emplace_back(path_in(folder, fs::path(shard).lexically_normal()));
  }
  if (files_.empty()) {
    for (const fs::path& shard : shards_in(folder)) files_.emplace_back(shard);
    if (files_.empty()) refuse(folder, "there is no .safetensors file");
  }
  int64_t entries = 0;
  for (const MappedFile& file : files_) {
    const std::string_view header = header_of(file);
    entries += std::count(header.begin(), header.end(), '}');
    if (entries > kMostTensors) refuse(folder, "it has over {} tensors", kMostTensors);
  }
  for (const MappedFile& file : files_) add_tensors_of(file);
  for (const auto& [name, shard] : index.tensors) {
    if (find(name) == nullptr) refuse(index_path, "{}: it is not in {}", name, *shard);
  }
}

void Tensors::add_tensors_of(const MappedFile& file) {
  const std::string_view header = header_of(file);
  const std::string_view data = file.bytes().substr(8 + header.size());
  std::vector<const Tensor*> stored;
  Entry entry;
  const auto finish_entry = [&] {
    if (entry.tensor == nullptr) return;
    finish(entry, data);
    if (entry.tensor->bytes > 0) stored.push_back(entry.tensor);
  };
  stream_json(header, file.path(), [&](const JsonValue& value) {
    const std::string& name = value.path[0];
    if (name == "__metadata__") return;
    if (value.path.size() > 1) return entry.add(value);
    finish_entry();
    if (name.size() > kMostNameBytes) {
      refuse(file.path(), "the name {:.40}... has over {} bytes", name, kMostNameBytes);
    }
    const auto [place, added] = tensors_.try_emplace(name, Tensor{.name = name, .file = &file});
    if (!added) refuse(place->second, "it is also in {}", file.path().filename().string());
    entry = {&place->second};
  });
  finish_entry();

  std::sort(stored.begin(), stored.end(),
            [](const Tensor* a, const Tensor* b) { return a->data < b->data; });
  for (size_t i = 1; i < stored.size(); ++i) {
    if (stored[i]->data < stored[i - 1]->data + stored[i - 1]->bytes) {
      refuse(*stored[i], "its bytes overlap those of {}", stored[i - 1]->name);
    }
  }
}

const Tensor* Tensors::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

}  // namespace anyfp4::core
