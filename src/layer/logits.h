// A router's logits, from its 16-bit weights.
#pragma once

#include <cstdint>

#include "format/types.h"

namespace anyfp4::core {

// logits = x weight^T + bias, summed in FP32 and rounded once.
struct LogitsStep {
  const void* x = nullptr;
  int64_t x_stride = 0;          // 0 means contiguous
  const void* weight = nullptr;  // [experts, inputs]
  const void* bias = nullptr;    // [experts], or null
  Dtype dtype = Dtype::kBf16;    // of these three
  int64_t tokens = 0;
  int experts = 0;
  int inputs = 0;

  void* logits = nullptr;  // [tokens, experts]
  Dtype logits_dtype = Dtype::kBf16;
};

class Backend;
struct Queue;

// Checks the step, and runs it.
void find_logits(LogitsStep step, const Backend& backend, const Queue& queue);

}  // namespace anyfp4::core
