// A model's config.json. Multimodal models keep the language model's keys under "text_config".
#pragma once

#include <initializer_list>
#include <map>
#include <string>

#include "checkpoint/files.h"
#include "format/weight.h"

namespace anyfp4::core {

class Config {
 public:
  using Keys = std::initializer_list<const char*>;

  explicit Config(const std::filesystem::path& folder);

  // One that an engine has read. No other file is beside it.
  static Config of_text(std::string_view text);

  const std::filesystem::path& path() const { return path_; }
  bool is_file() const { return path_.has_parent_path(); }
  bool is_multimodal() const { return json_.contains("text_config"); }

  // The first of the keys that is present and not null; a null if none is.
  const Json& find(Keys keys) const;

  // A positive integer, which must be there.
  int64_t size(Keys keys) const;

  // A non-negative integer.
  int64_t size_or(Keys keys, int64_t otherwise) const;

  // Empty if missing.
  std::string text(Keys keys) const;

  // False if missing.
  bool flag(Keys keys) const;

  // Every key that find() can see.
  std::map<std::string, const Json*> keys() const;

  std::string model_type() const;

  int64_t experts() const;  // 0 in a dense model
  int64_t top_k() const;

 private:
  Config(std::filesystem::path path, Json json) : path_(std::move(path)), json_(std::move(json)) {}

  const Json& language_model() const;  // a null unless the model has other parts

  std::filesystem::path path_;
  Json json_;
};

}  // namespace anyfp4::core
