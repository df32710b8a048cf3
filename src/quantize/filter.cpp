#include "quantize/filter.h"

#include <fnmatch.h>

#include "base/error.h"

namespace anyfp4::core {

Filter::Filter(std::vector<std::string> ignore, std::vector<std::string> only)
    : ignore_(std::move(ignore)), only_(std::move(only)) {}

bool Filter::any_matches(const std::vector<std::string>& globs, const std::string& module) {
  bool any = false;
  for (const std::string& glob : globs) {
    if (fnmatch(("*." + glob + ".*").c_str(), ("." + module + ".").c_str(), 0) != 0) continue;
    matched_.insert(glob);
    any = true;
  }
  return any;
}

const char* Filter::reason_to_leave(const std::string& module) {
  const bool wanted = only_.empty() || any_matches(only_, module);
  if (any_matches(ignore_, module)) return "--ignore names it";
  return wanted ? nullptr : "--only doesn't name it";
}

void Filter::require_all_matched() const {
  for (const auto* globs : {&ignore_, &only_}) {
    for (const std::string& glob : *globs) {
      require(matched_.contains(glob), "{} '{}' matches no module of the model",
              globs == &only_ ? "--only" : "--ignore", glob);
    }
  }
}

}  // namespace anyfp4::core
