// Reads JSON a value at a time. A tree of a large header would take several times as long and as
// much memory, and would hide a key that comes twice.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "checkpoint/files.h"

namespace anyfp4::core {

// An object or an array comes before its contents.
struct JsonValue {
  std::span<const std::string> path;  // a key for each level, which is empty within an array
  Json::value_t type = Json::value_t::null;
  uint64_t number = 0;  // if it is a non-negative integer
  std::string_view text;
};

// The text must hold an object, which itself is not visited.
void stream_json(std::string_view text, const std::filesystem::path& file,
                 const std::function<void(const JsonValue&)>& visit);

}  // namespace anyfp4::core
