// No exception may reach TensorRT, so failures go to its logger.
#pragma once

#include <NvInferRuntime.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <exception>

namespace anyfp4::tensorrt {

// Null unless TensorRT or Edge-LLM loaded the library.
inline std::atomic<nvinfer1::ILogger*> logger;

// Returns 0, or logs why `action` failed and returns -1.
template <typename Action>
int32_t logging(const char* subject, Action action) noexcept {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    std::array<char, 1024> message{};
    std::snprintf(message.data(), message.size(), "anyfp4: %s: %s", subject, error.what());
    if (nvinfer1::ILogger* own = logger) {
      own->log(nvinfer1::ILogger::Severity::kERROR, message.data());
    } else {
      std::fprintf(stderr, "%s\n", message.data());
    }
    return -1;
  }
}

}  // namespace anyfp4::tensorrt
