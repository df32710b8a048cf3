// A checkpoint's files as bytes and as JSON.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/error.h"

namespace anyfp4::core {

using Json = nlohmann::json;

// The message starts with the file, and then names the tensor or key.
template <typename... Args>
[[noreturn]] void refuse(const std::filesystem::path& file, fmt::format_string<Args...> text,
                         Args&&... args) {
  fail(ANYFP4_BAD_CHECKPOINT, "{}: {}", file.string(),
       fmt::format(text, std::forward<Args>(args)...));
}

// Runs `read`, and blames `file` if what it found makes no sense as JSON or as an argument.
template <typename Reader>
auto blaming(const std::filesystem::path& file, Reader read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    refuse(file, "{}", error.what());
  } catch (const Error& error) {
    if (error.status() != ANYFP4_INVALID_ARGUMENT) throw;
    refuse(file, "{}", error.what());
  }
}

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  std::string_view bytes() const { return {data_.get(), size_}; }

 private:
  std::filesystem::path path_;
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

// The text must hold an object.
Json parse_json(std::string_view text, const std::filesystem::path& file);
Json read_json(const std::filesystem::path& file);

// The member, or a null if it is missing or `object` isn't one.
const Json& member(const Json& object, std::string_view key);

}  // namespace anyfp4::core
