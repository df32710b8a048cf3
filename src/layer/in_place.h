// NVFP4 weights that stay the caller's, and are given to each call. They lie as the Blackwell
// layout does, but with no padding of the codes, and with codes and scales in two arrays.
#pragma once

#include "layer/projection.h"

namespace anyfp4::core {

struct InPlaceSpec {
  int64_t inputs = 0;
  int64_t outputs = 0;     // of a linear layer, or of an expert's up projection
  int64_t experts = 0;     // 0 for a linear layer
  bool in_halves = false;  // all up rows and then all gate rows, rather than 64 of each in turn
  MoeOptions moe;
  Precision precision = Precision::kA16;
  size_t workspace_limit = 0;  // 0 for none
  bool batch_invariant = false;
  bool atomic_sum = false;
};

struct InPlaceWeight {
  const void* codes = nullptr;
  const void* scales = nullptr;
  const float* global_scale = nullptr;
};

// These point at nothing yet.
Projection first_in_place(const InPlaceSpec& spec);
Projection down_in_place(const InPlaceSpec& spec);

void validate(const InPlaceWeight& weight, const char* name);

Packed pointing_at(const InPlaceWeight& weight, Packed packed);

}  // namespace anyfp4::core
