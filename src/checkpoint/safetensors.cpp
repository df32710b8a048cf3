#include "checkpoint/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <regex>
#include <set>
#include <unordered_map>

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

// The shards, each once, and the one that has each tensor.
struct Index {
  std::set<std::string, std::less<>> shards;
  std::unordered_map<std::string, const std::string*> shard_of;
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
      shard = index.shards.emplace(relative.string()).first;
    }
    if (index.shard_of.try_emplace(value.path[1], &*shard).first->second != &*shard) {
      refuse(path, "{}: it is listed twice, for different shards", value.path[1]);
    }
  });
  if (index.shard_of.empty()) refuse(path, "there is no weight_map");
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

// Without an index, only their names tell how many there should be.
void require_all_numbers(const fs::path& folder, const std::set<fs::path>& shards) {
  static const std::regex numbered(R"((.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors))");
  std::map<std::string, std::set<int>> series;
  std::map<std::string, int> counts;
  for (const fs::path& shard : shards) {
    const std::string name = shard.filename();
    if (std::smatch match; std::regex_match(name, match, numbered)) {
      const std::string pattern = fmt::format("{}*{}", match.str(1), match.str(3));
      series[pattern].insert(std::stoi(match[2]));
      counts[pattern] = std::stoi(match[4]);
    }
  }
  for (const auto& [pattern, numbers] : series) {
    // Some count from 0, and then end either at the count or before it.
    const int last = counts[pattern] - (numbers.contains(0) ? 1 : 0);
    for (int number = 1; number <= last; ++number) {
      if (!numbers.contains(number)) refuse(folder, "shard {} of {} is missing", number, pattern);
    }
  }
}

// The format has no byte that belongs to no tensor. One that does is a sign of damage, such as a
// resumed download that appended.
void require_tiling(std::vector<const Tensor*> stored, const MappedFile& file,
                    std::string_view data) {
  std::sort(stored.begin(), stored.end(),
            [](const Tensor* a, const Tensor* b) { return a->data < b->data; });
  const auto* next = reinterpret_cast<const uint8_t*>(data.data());
  for (size_t i = 1; i < stored.size(); ++i) {
    if (stored[i]->data < stored[i - 1]->data + stored[i - 1]->bytes) {
      refuse(*stored[i], "its bytes overlap those of {}", stored[i - 1]->name);
    }
  }
  for (const Tensor* tensor : stored) {
    if (tensor->data > next) {
      refuse(*tensor, "the {} bytes before it belong to no tensor", tensor->data - next);
    }
    next += tensor->bytes;
  }
  if (const auto rest = reinterpret_cast<const uint8_t*>(data.data()) + data.size() - next) {
    refuse(file.path(), "it has {} bytes after its last tensor{}", rest,
           stored.empty() ? "" : ", " + stored.back()->name);
  }
}

}  // namespace

std::vector<float> Tensor::floats(int64_t first, int64_t count, int64_t step) const {
  const Dtype type = dtype == "F32" ? Dtype::kFp32 : dtype == "F16" ? Dtype::kFp16 : Dtype::kBf16;
  std::vector<float> values(count);
  // The usual case, as a loop that is vectorized.
  if (type == Dtype::kBf16 && step == 1) {
    const uint8_t* bytes = data + 2 * first;
    for (int64_t i = 0; i < count; ++i)
      values[i] = bf16_value(bytes[2 * i] | bytes[2 * i + 1] << 8);
    return values;
  }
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

Tensors::Tensors(const fs::path& folder) : folder_(folder) {
  const fs::path index_path = path_in(folder, "model.safetensors.index.json");
  const Index index = fs::exists(index_path) ? read_index(index_path) : Index{};
  // Other readers would take that file instead, and we can't tell which of the two is stale.
  if (!index.shards.empty() && !index.shards.contains("model.safetensors") &&
      fs::exists(path_in(folder, "model.safetensors"))) {
    refuse(folder,
           "it has both model.safetensors and model.safetensors.index.json, which names other "
           "files; remove whichever is stale");
  }
  for (const std::string& shard : index.shards) files_.emplace_back(path_in(folder, shard));
  if (files_.empty()) {
    const std::set<fs::path> shards = shards_in(folder);
    if (shards.empty()) refuse(folder, "there is no .safetensors file");
    require_all_numbers(folder, shards);
    for (const fs::path& shard : shards) files_.emplace_back(shard);
  }
  int64_t entries = 0;
  for (const MappedFile& file : files_) {
    const std::string_view header = header_of(file);
    entries += std::count(header.begin(), header.end(), '}');
    if (entries > kMostTensors) refuse(folder, "it has over {} tensors", kMostTensors);
  }
  auto shard = index.shards.begin();
  size_t listed = 0;
  for (const MappedFile& file : files_) {
    const std::string* own = shard != index.shards.end() ? &*shard++ : nullptr;
    add_tensors_of(file, [&](const std::string& name) {
      const auto entry = index.shard_of.find(name);
      if (entry == index.shard_of.end()) return false;
      if (entry->second == own) ++listed;
      return entry->second != own;
    });
  }
  if (listed == index.shard_of.size()) return;
  for (const auto& [name, file] : std::map(index.shard_of.begin(), index.shard_of.end())) {
    if (find(name) == nullptr) refuse(index_path, "{}: it is not in {}", name, *file);
  }
}

void Tensors::add_tensors_of(const MappedFile& file,
                             const std::function<bool(const std::string&)>& is_stale) {
  const std::string_view header = header_of(file);
  const std::string_view data = file.bytes().substr(8 + header.size());
  std::vector<const Tensor*> stored;
  std::deque<Tensor> stale;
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
    if (is_stale(name)) {
      entry = {&stale.emplace_back(Tensor{.name = name, .file = &file})};
      return;
    }
    const auto [place, added] = tensors_.try_emplace(name, Tensor{.name = name, .file = &file});
    if (!added) refuse(place->second, "it is also in {}", file.path().filename().string());
    entry = {&place->second};
  });
  finish_entry();
  require_tiling(std::move(stored), file, data);
}

Report Tensors::by_file(const std::function<bool(const Tensor&)>& wanted) const {
  std::map<std::string, std::vector<std::string_view>> names;
  for (const auto& [name, tensor] : tensors_) {
    if (wanted(tensor)) names[tensor.file->path().lexically_relative(folder_)].push_back(name);
  }
  return names;
}

const Tensor* Tensors::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

}  // namespace anyfp4::core
