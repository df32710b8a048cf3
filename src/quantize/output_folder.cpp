#include "quantize/output_folder.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace anyfp4::core {

namespace fs = std::filesystem;

OutputFolder::OutputFolder(const fs::path& path) : path_(fs::weakly_canonical(fs::absolute(path))) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  const std::string suffix = fmt::format(".{}.partial", getpid());
  partial_ = fs::exists(path_) ? path_ / suffix : fs::path(path_.string() + suffix);
  if (fs::exists(path_)) require_empty();
  std::error_code error;
  fs::create_directories(partial_, error);
  require(!error, "can't write {}: {}", path_.string(), error.message());
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(partial_, ignored);
}

void OutputFolder::require_empty() const {
  require(fs::is_directory(path_), "{} already exists, and is never overwritten", path_.string());
  for (const fs::path& entry : fs::directory_iterator(path_)) {
    // A new file system has that folder.
    require(entry == partial_ || entry.filename() == "lost+found",
            "{} already exists, and is never overwritten: it holds {}", path_.string(),
            entry.filename().string());
  }
}

void OutputFolder::publish() const {
  std::error_code error;
  if (partial_.parent_path() != path_) {
    fs::rename(partial_, path_, error);
  } else {
    require_empty();
    std::vector<fs::path> files(fs::directory_iterator(partial_), {});
    // Nothing opens a folder without its config.
    std::partition(files.begin(), files.end(),
                   [](const fs::path& file) { return file.filename() != "config.json"; });
    for (auto file = files.begin(); file != files.end() && !error; ++file) {
      fs::rename(*file, path_ / file->filename(), error);
    }
    for (auto file = files.begin(); file != files.end() && error; ++file) {
      fs::remove(path_ / file->filename());
    }
  }
  require(!error, "can't write {}: {}", path_.string(), error.message());
}

}  // namespace anyfp4::core
