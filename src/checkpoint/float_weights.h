// Weights that aren't FP4: BF16, F16 or F32, or FP8 with its scales.
#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "format/types.h"

namespace anyfp4::core {

// A matrix, or a stack of them.
inline bool is_fp8_weight(const Tensor& tensor) {
  return tensor.dtype == "F8_E4M3" && tensor.shape.size() >= 2 &&
         (tensor.name.ends_with(".weight") || tensor.name.ends_with("_proj"));
}

// The scales of such weights and of their input, which mean nothing without them.
std::vector<const Tensor*> scales_of_fp8(const Tensor& weights, const Tensors& tensors);

// Refuses FP8 weights with no scale, if their input or the same weights of another layer have one.
// Others may be plain FP8, and are left for whatever expands them.
void check_fp8_scales(const Tensors& tensors);

class FloatWeights {
 public:
  // FP8 may have a scale for the whole tensor, or for each expert, row, block or tile.
  FloatWeights(const Tensor& tensor, const Tensors& tensors, const Config& config);

  const Tensor& tensor() const { return *tensor_; }

  // `count` values along one axis, which are `step` elements apart.
  std::vector<float> floats(int64_t first, int64_t count, int64_t step = 1) const;

  // Whole rows. Refuses a NaN or an infinity.
  void expand(int64_t first, int64_t count, Dtype dtype, void* out) const;

 private:
  struct Axis {
    int64_t size = 0;
    int64_t stride = 0;
    int64_t block = 0;  // how many weights along it share a scale
    int64_t scale_stride = 0;
  };

  void find_blocks(const Config& config);
  std::vector<float> scales(int64_t first, int64_t count, int64_t step) const;

  const Tensor* tensor_;
  const Tensor* scales_ = nullptr;
  std::vector<Axis> axes_;
};

}  // namespace anyfp4::core
