// Writing files so that a failure is noticed and leaves nothing half written.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <string_view>

#include "base/error.h"

namespace anyfp4::core {

class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path)
      : path_(std::move(path)),
        descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
    check(descriptor_ >= 0);
  }
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile() { close(descriptor_); }

  void write(int64_t offset, std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
      check(written > 0);
      offset += written;
      bytes.remove_prefix(written);
    }
  }

  void sync() const { check(fsync(descriptor_) == 0); }

 private:
  void check(bool succeeded) const {
    if (succeeded) return;
    fail(ANYFP4_INVALID_ARGUMENT, "can't write {}: {}", path_.string(),
         std::generic_category().message(errno));
  }

  std::filesystem::path path_;
  int descriptor_;
};

inline void write_file(const std::filesystem::path& path, std::string_view content) {
  const OutputFile file(path);
  file.write(0, content);
  file.sync();
}

// A file that is made under another name. A reader sees all of it or none, even after a
// crash or a power cut.
class Pending {
 public:
  explicit Pending(std::filesystem::path path)
      : path_(std::move(path)), partial_(fmt::format("{}.{}.partial", path_.string(), getpid())) {}
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending() {
    std::error_code ignored;
    std::filesystem::remove(partial_, ignored);
  }

  const std::filesystem::path& partial() const { return partial_; }

  void publish() const {
    std::error_code error;
    std::filesystem::rename(partial_, path_, error);
    require(!error, "can't write {}: {}", path_.string(), error.message());
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
};

}  // namespace anyfp4::core
