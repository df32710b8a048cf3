// The folder that `quantize` fills.
#pragma once

#include <filesystem>

namespace anyfp4::core {

// A reader finds a whole model in it or none, and a failure leaves it as it was. A new one appears
// with a single rename. One that exists is kept, since it may be a mount point or somebody's
// working directory, and has an owner and a mode.
class OutputFolder {
 public:
  // Refuses one that has anything in it.
  explicit OutputFolder(const std::filesystem::path& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  // Where to write until then.
  const std::filesystem::path& partial() const { return partial_; }

  void publish() const;

 private:
  void require_empty() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
};

}  // namespace anyfp4::core
