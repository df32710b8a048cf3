// A checkpoint's files as bytes and as JSON.
#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/error.h"

namespace anyfp4::core {

using Json = nlohmann::json;

// The message starts with the file, and then names the tensor or key. It is always valid UTF-8.
[[noreturn]] void refuse_for(const std::filesystem::path& file, const std::string& cause);

template <typename... Args>
[[noreturn]] void refuse(const std::filesystem::path& file, fmt::format_string<Args...> text,
                         Args&&... args) {
  refuse_for(file, fmt::format(text, std::forward<Args>(args)...));
}

// Runs `read`, and blames `file` if what it found makes no sense as JSON or as an argument.
template <typename Reader>
auto blaming(const std::filesystem::path& file, Reader read) {
  try {
    return read();
  } catch (const Json::parse_error& error) {
    refuse(file, "this is not JSON in UTF-8: {:.300}", error.what());
  } catch (const Json::exception& error) {
    refuse(file, "{:.300}", error.what());
  } catch (const Error& error) {
    if (error.status() != ANYFP4_INVALID_ARGUMENT) throw;
    refuse(file, "{}", error.what());
  }
}

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path, size_t most_bytes = SIZE_MAX);

  const std::filesystem::path& path() const { return path_; }
  std::string_view bytes() const { return {data_.get(), size_}; }

  // Asks the system to drop its pages from memory. They are read again if they are used again.
  void release_pages() const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

// A config file, which must hold an object.
Json read_json(const std::filesystem::path& file);

Json parse_json(std::string_view text, const std::filesystem::path& file);

// A member that must be a whole number if it is there.
int64_t whole_number(const Json& object, const char* key, int64_t otherwise);

// Likewise text, which comes back in lower case. Empty if missing.
std::string lower_text(const Json& object, const char* key);

// The member, or a null if it is missing or `object` isn't one.
const Json& member(const Json& object, std::string_view key);

}  // namespace anyfp4::core
