#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

namespace anyfp4::core {
namespace {

// Copying and printing JSON recurse.
constexpr int kDeepestNesting = 64;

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

MappedFile::MappedFile(const std::filesystem::path& path) : path_(path) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) refuse(path, "can't be read: {}", error.message());
  if (size_ == 0) refuse(path, "the file is empty");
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

Json parse_json(std::string_view text, const std::filesystem::path& file) {
  Json json = blaming(file, [&] { return Json::parse(without_python_floats(text, file)); });
  if (!json.is_object()) refuse(file, "expected a JSON object, but found {}", json.type_name());
  return json;
}

Json read_json(const std::filesystem::path& file) {
  return parse_json(MappedFile(file).bytes(), file);
}

const Json& member(const Json& object, std::string_view key) {
  static const Json missing;
  const auto found = object.find(key);
  return found == object.end() ? missing : *found;
}

}  // namespace anyfp4::core
