#include "quantize/shard_writer.h"

#include <algorithm>
#include <numeric>

#include "base/json.h"
#include "base/math.h"

namespace anyfp4::core {

ShardWriter::ShardWriter(const std::filesystem::path& path, const Entries& entries) : file_(path) {
  // The format allows no gaps, so sizes that are multiples of 8 go first, and then those of 4
  // and 2. That leaves every tensor aligned.
  std::vector<const Entries::value_type*> order;
  for (const auto& entry : entries) order.push_back(&entry);
  const auto alignment = [](const auto* entry) { return std::gcd(entry->second.bytes, 8); };
  std::stable_sort(order.begin(), order.end(),
                   [&](const auto* a, const auto* b) { return alignment(a) > alignment(b); });

  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (const auto* named : order) {
    const auto& [name, entry] = *named;
    header[name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {end, end + entry.bytes}}};
    next_[name] = std::exchange(end, end + entry.bytes);
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), 8), ' ');
  const uint64_t size = text.size();
  text.insert(0, reinterpret_cast<const char*>(&size), sizeof(size));
  file_.write(0, text);
  for (auto& [name, offset] : next_) offset += std::ssize(text);
  if (end > 0) data_end_ = std::ssize(text) + end;
}

void ShardWriter::fill_with_zeros() const {
  if (data_end_ > 0) file_.write(data_end_ - 1, std::string(1, 0));
}

void ShardWriter::append(const std::string& name, std::span<const uint8_t> bytes) {
  int64_t& offset = next_.at(name);
  file_.write(offset, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  offset += std::ssize(bytes);
}

}  // namespace anyfp4::core
