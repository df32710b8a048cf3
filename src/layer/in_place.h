// NVFP4 weights that stay the caller's, and are given to each call. They lie as the Blackwell
// layout does, but with no padding of the codes, and with codes and scales in two arrays.
#pragma once

#include "layer/projection.h"

namespace anyfp4::core {

struct InPlaceSpec {
  int64_t inputs = 0;
  int64_t outputs = 0;  // of a linear layer, or of an expert's up projection
  int64_t experts = 0;  // 0 for a linear layer
  MoeOptions moe;
  Precision precision = Precision::kA16;
  size_t workspace_limit = 0;  // 0 for none
};

struct InPlaceWeight {
  const void* codes = nullptr;
  const void* scales = nullptr;
  const float* global_scale = nullptr;
};

// It points at nothing yet. `rows` are those of the gate and of the up, if it is gated.
Projection in_place_projection(int64_t rows, int64_t columns, int64_t experts, bool gated);

void validate(const InPlaceWeight& weight, const char* name);

Packed pointing_at(const InPlaceWeight& weight, Packed packed);

}  // namespace anyfp4::core
