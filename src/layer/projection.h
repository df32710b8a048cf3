// The packed weights of one GEMM, and the memory that holds them.
#pragma once

#include <span>

#include "format/weight.h"
#include "layer/backend.h"

namespace anyfp4::core {

struct Projection {
  Memory memory;
  size_t bytes = 0;
  Packed packed;
  WeightShape shape;  // of the fused parts
  int scale_span = 0;
  float static_fp8_scale = 0;
  float static_fp4_scale = 0;
  const float* pre_quant_scale = nullptr;  // [experts, columns] or [columns]; null if none
};

WeightShape fused_shape(std::span<const Weight> parts);

// What a projection takes apart from bias and pre_quant_scale.
int64_t packed_bytes(Layout layout, const WeightShape& shape, int64_t experts);

enum class Role {
  kInput,       // parts follow one another, and all experts share a pre_quant_scale
  kGatedInput,  // likewise, but the two parts are interleaved
  kDown,        // each expert has its own pre_quant_scale
};

Projection pack_projection(const Backend& backend, Layout layout, std::span<const Weight> parts,
                           Role role);

}  // namespace anyfp4::core
