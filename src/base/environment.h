#pragma once

#include <cstdlib>
#include <string>

namespace anyfp4::core {

// Empty if the variable isn't set.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

}  // namespace anyfp4::core
