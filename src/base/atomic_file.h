#pragma once

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string_view>

#include "base/error.h"

namespace anyfp4::core {

// A reader sees the old file or all of the new one, even after a crash or a power cut.
inline void replace_file(const std::filesystem::path& path, std::string_view content) {
  const std::filesystem::path partial = fmt::format("{}.{}.partial", path.string(), getpid());
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(partial.c_str(), "wb"), std::fclose);
  if (file != nullptr &&
      std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() &&
      std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0 &&
      std::rename(partial.c_str(), path.c_str()) == 0) {
    return;
  }
  const std::error_code cause(errno, std::generic_category());
  std::remove(partial.c_str());
  fail(ANYFP4_INVALID_ARGUMENT, "can't write {}: {}", path.string(), cause.message());
}

}  // namespace anyfp4::core
