// One GEMM of a call, with the steps that its kernel needs around it.
#pragma once

#include "layer/projection.h"
#include "layer/workspace.h"

namespace anyfp4::core {

// Whether a grouped GEMM can write a linear layer's output itself.
bool takes_grouped_sums(const void* out, int64_t stride, int64_t outputs, Dtype dtype);

struct Multiplier {
  // `gemm` reads rows of the call's dtype.
  void operator()(GemmStep gemm, const Projection& projection, const Launch& launch) const;

  const Backend& backend;
  const Queue& queue;
  uint8_t* workspace;
  const WorkspaceLayout& layout;

 private:
  void run_grouped(const GemmStep& gemm, QuantizeStep quantize) const;
};

}  // namespace anyfp4::core
