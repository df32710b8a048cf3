#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <system_error>

#include "checkpoint/limits.h"

namespace anyfp4::core {
namespace {

// Python's json module writes NaN and Infinity, which JSON lacks, and published configs have them
// (Mamba's time_step_limit). None of our keys can be either, so they become zeros.
std::string without_python_floats(std::string_view original, const std::filesystem::path& file) {
  std::string text(original);
  bool in_string = false;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == '[' || c == '{') {
      if (++depth > kDeepestNesting) refuse(file, "JSON nested over {} deep", kDeepestNesting);
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (c == 'N' || c == 'I') {
      const std::string_view word = c == 'N' ? "NaN" : "Infinity";
      if (original.substr(i).starts_with(word)) {
        text.replace(i, word.size(), fmt::format("{:<{}}", 0, word.size()));
      }
    }
  }
  return text;
}

}  // namespace

void refuse_for(const std::filesystem::path& file, const std::string& cause) {
  // A parser's message quotes the bytes that it stopped at.
  const Json message = file.string() + ": " + cause;
  throw Error(ANYFP4_BAD_CHECKPOINT,
              Json::parse(message.dump(-1, ' ', false, Json::error_handler_t::replace)));
}

MappedFile::MappedFile(const std::filesystem::path& path, size_t most_bytes) : path_(path) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) refuse(path, "can't be read: {}", error.message());
  if (size_ == 0) refuse(path, "the file is empty");
  if (size_ > most_bytes) refuse(path, "it has {} bytes, and the limit is {}", size_, most_bytes);
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* data =
      descriptor < 0 ? MAP_FAILED : mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
  error = {errno, std::generic_category()};
  if (descriptor >= 0) close(descriptor);
  if (data == MAP_FAILED) refuse(path, "can't be read: {}", error.message());
  data_ = {static_cast<const char*>(data),
           [data, size = size_](const char*) { munmap(data, size); }};
  if (bytes().starts_with("version https://git-lfs")) {
    refuse(path, "this is a Git LFS pointer, not the file itself; run 'git lfs pull'");
  }
}

void MappedFile::release_pages() const {
  // The page cache keeps whatever is mapped, so the mapping lets go first.
  madvise(const_cast<char*>(data_.get()), size_, MADV_DONTNEED);  // NOLINT(*-const-cast)
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  close(descriptor);
}

Json read_json(const std::filesystem::path& file) {
  const MappedFile mapped(file, kMostConfigBytes);
  return parse_json(mapped.bytes(), file);
}

Json parse_json(std::string_view text, const std::filesystem::path& file) {
  // Every value but the first follows one of these.
  const auto starts_value = [](char c) { return c == ',' || c == '[' || c == '{'; };
  if (std::count_if(text.begin(), text.end(), starts_value) > kMostConfigValues) {
    refuse(file, "it has over {} values", kMostConfigValues);
  }
  Json json = blaming(file, [&] { return Json::parse(without_python_floats(text, file)); });
  if (!json.is_object()) refuse(file, "expected a JSON object, but found {}", json.type_name());
  return json;
}

int64_t whole_number(const Json& object, const char* key, int64_t otherwise) {
  const Json& value = member(object, key);
  if (value.is_null()) return otherwise;
  const double number = value.is_number() ? value.get<double>() : 0.5;
  require(number == std::floor(number) && std::abs(number) < 1e9,
          "{} must be a whole number, not {}", key, value.dump());
  return static_cast<int64_t>(number);
}

std::string lower_text(const Json& object, const char* key) {
  const Json& value = member(object, key);
  if (value.is_null()) return {};
  require(value.is_string(), "{} must be text, not {}", key, value.dump());
  std::string text = value;
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

const Json& member(const Json& object, std::string_view key) {
  static const Json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

}  // namespace anyfp4::core
