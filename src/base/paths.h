// Joining paths where memory may run out.
#pragma once

#include <filesystem>
#include <string>

namespace anyfp4::core {

// folder / name. libstdc++'s operator crashes if `folder` ends in a slash and an allocation fails.
inline std::filesystem::path path_in(const std::filesystem::path& folder, const std::string& name) {
  const std::string& text = folder.native();
  return text + (text.empty() || text.ends_with('/') ? "" : "/") + name;
}

}  // namespace anyfp4::core
