#include "checkpoint/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "format/numbers.h"

namespace anyfp4::core {
namespace {

namespace fs = std::filesystem;

// The format's own limit.
constexpr uint64_t kLargestHeader = 100'000'000;

// Zero for a type that we don't know, and so never read.
int64_t element_bytes(const std::string& dtype) {
  static const std::map<std::string, int64_t> sizes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
      {"BF16", 2}, {"F16", 2}, {"U16", 2}, {"I16", 2},     {"F32", 4},     {"U32", 4},
      {"I32", 4},  {"F64", 8}, {"U64", 8}, {"I64", 8}};
  const auto found = sizes.find(dtype);
  return found == sizes.end() ? 0 : found->second;
}

std::vector<int64_t> sizes_in(const Tensor& tensor, const Json& entry, const char* key) {
  const Json& list = member(entry, key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](const Json& size) {
        return size.is_number_unsigned() && size.get<int64_t>() >= 0;
      })) {
    refuse(tensor, "its {} must be a list of non-negative integers", key);
  }
  return list.get<std::vector<int64_t>>();
}

// Fills in the tensor and returns its bytes.
std::string_view read_entry(Tensor& tensor, const Json& entry, std::string_view data) {
  if (!member(entry, "dtype").is_string()) refuse(tensor, "it has no dtype");
  tensor.dtype = entry["dtype"];
  tensor.shape = sizes_in(tensor, entry, "shape");
  tensor.elements = 1;
  for (const int64_t size : tensor.shape) {
    if (size > 0 && tensor.elements > INT64_MAX / 8 / size) refuse(tensor, "its size overflows");
    tensor.elements *= size;
  }
  const std::vector<int64_t> offsets = sizes_in(tensor, entry, "data_offsets");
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
  return data.substr(offsets[0], bytes);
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
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (!fs::exists(index_path)) {
    for (const fs::path& shard : shards_in(folder)) add_file(shard);
    if (files_.empty()) refuse(folder, "there is no .safetensors file");
    return;
  }
  const Json index = read_json(index_path);
  const Json& shard_of = member(index, "weight_map");
  if (!shard_of.is_object()) refuse(index_path, "there is no weight_map");
  std::set<std::string> shards;
  for (const auto& [name, shard] : shard_of.items()) {
    if (!shard.is_string()) refuse(index_path, "{}: its shard is not a file name", name);
    if (shards.insert(shard).second) {
      const fs::path relative = fs::path(shard.get<std::string>()).lexically_normal();
      if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
        refuse(index_path, "the shard '{}' is outside the folder", relative.string());
      }
      add_file(folder / relative);
    }
    if (find(name) == nullptr) {
      refuse(index_path, "{}: it is not in {}", name, shard.get<std::string>());
    }
  }
}

void Tensors::add_file(const fs::path& path) {
  const MappedFile& file = files_.emplace_back(path);
  const std::string_view bytes = file.bytes();
  uint64_t header_bytes = 0;
  bytes.copy(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  if (header_bytes > kLargestHeader) refuse(path, "this is not a safetensors file");
  if (8 + header_bytes > bytes.size()) refuse(path, "the file is truncated within its header");
  const Json header = parse_json(bytes.substr(8, header_bytes), path);

  std::multimap<const char*, std::pair<size_t, const Tensor*>> by_start;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto [place, added] = tensors_.try_emplace(name, Tensor{.name = name, .file = &file});
    if (!added) refuse(place->second, "it is also in {}", path.filename().string());
    const std::string_view own = read_entry(place->second, entry, bytes.substr(8 + header_bytes));
    if (!own.empty()) by_start.emplace(own.data(), std::pair{own.size(), &place->second});
  }
  const char* end = bytes.data();
  for (const auto& [start, owner] : by_start) {
    if (start < end) refuse(*owner.second, "its bytes overlap another tensor's");
    end = start + owner.first;
  }
}

const Tensor* Tensors::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

}  // namespace anyfp4::core
