// The parameters and the grid of a portable GEMM.
#pragma once

#include "cuda/images.h"
#include "cuda/runtime.h"

namespace anyfp4::core {

GemmParams portable_params(const GemmStep& step, const Launch& shape, int group);
dim3 portable_grid(const GemmStep& step, const Launch& shape, int group);

}  // namespace anyfp4::core
