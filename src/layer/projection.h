// One GEMM's weights, as a launcher sees them.
#pragma once

#include "format/weight.h"
#include "pack/packed.h"

namespace anyfp4::core {

struct Projection {
  Packed packed;
  WeightShape shape;  // of the fused parts
  float static_fp8_scale = 0;
  float static_fp4_scale = 0;
  // [experts, columns], or null. The rows of a layer's first projection are all the same.
  float* pre_quant_scale = nullptr;

  float static_scale(InputFormat input) const {
    return input == InputFormat::kFp8 ? static_fp8_scale : static_fp4_scale;
  }
};

}  // namespace anyfp4::core
