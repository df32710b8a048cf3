// Failures inside the library are exceptions; the C API turns them into a status and a message.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "anyfp4/anyfp4.h"

namespace anyfp4::core {

class Error : public std::runtime_error {
 public:
  Error(anyfp4_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  anyfp4_status status() const { return status_; }

 private:
  anyfp4_status status_;
};

template <typename... Args>
[[noreturn]] void fail(anyfp4_status status, fmt::format_string<Args...> text, Args&&... args) {
  throw Error(status, fmt::format(text, std::forward<Args>(args)...));
}

// Checks an argument. The message is built only on failure, so calls may use this freely.
template <typename... Args>
void require(bool condition, fmt::format_string<Args...> text, Args&&... args) {
  if (!condition) fail(ANYFP4_INVALID_ARGUMENT, text, std::forward<Args>(args)...);
}

}  // namespace anyfp4::core
