#include "layer/logits.h"

#include "format/names.h"
#include "layer/arrays.h"
#include "layer/backend.h"

namespace anyfp4::core {
namespace {

void validate_shape(const LogitsStep& step, bool on_gpu) {
  require_shape_of_logits(step.tokens, step.experts);
  require(step.inputs >= 8 && step.inputs <= kMaxDimension && step.inputs % 8 == 0,
          "inputs must be a multiple of 8, up to {}, not {}", kMaxDimension, step.inputs);
  require(step.dtype <= (on_gpu ? Dtype::kFp16 : Dtype::kFp32),
          "x and weight must be BF16 or FP16, or on the CPU FP32, not {}", name_of(step.dtype));
  require(step.logits_dtype == step.dtype || step.logits_dtype == Dtype::kFp32,
          "logits must be FP32 or have the dtype of x, not {}", name_of(step.logits_dtype));
  require_stride("x_stride", step.x_stride, step.inputs);
  require_aligned_rows_of_x(step.x_stride, on_gpu);
}

void validate_arrays(const LogitsStep& step, bool on_gpu) {
  const int64_t element = bytes_of(step.dtype);
  require_array("x", step.x, on_gpu ? 16 : element);
  require_array("weight", step.weight, on_gpu ? 16 : element);
  if (step.bias != nullptr) require_array("bias", step.bias, element);
  require_array("logits", step.logits, bytes_of(step.logits_dtype));
  const Extent logits(step.logits, step.tokens, 0, step.experts, bytes_of(step.logits_dtype));
  require(!logits.overlaps({step.x, step.tokens, step.x_stride, step.inputs, element}) &&
              !logits.overlaps({step.weight, step.experts, 0, step.inputs, element}) &&
              !logits.overlaps({step.bias, 1, 0, step.experts, element}),
          "logits must not overlap x, weight or bias");
}

}  // namespace

void find_logits(LogitsStep step, const Backend& backend, const Queue& queue) {
  validate_shape(step, backend.device().is_gpu());
  if (step.tokens == 0) return;
  validate_arrays(step, backend.device().is_gpu());
  if (step.x_stride == 0) step.x_stride = step.inputs;
  backend.find_logits(step, queue);
}

}  // namespace anyfp4::core
