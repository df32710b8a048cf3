#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace anyfp4::core {

// For what we write. It keeps keys in order, at the price of slow look-ups.
using Report = nlohmann::ordered_json;

// Names from files and paths needn't be valid UTF-8, and may hold a terminal's control codes.
inline std::string dump(const Report& report, int indent = -1) {
  return report.dump(indent, ' ', true, Report::error_handler_t::replace);
}

}  // namespace anyfp4::core
