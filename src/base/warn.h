#pragma once

#include <cstdio>
#include <mutex>
#include <set>
#include <string>

namespace anyfp4::core {

// Writes a line to stderr, unless this process has already written it.
inline void warn_once(const std::string& text) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (said.insert(text).second) std::fprintf(stderr, "anyfp4: %s\n", text.c_str());
}

}  // namespace anyfp4::core
