#pragma once

#include "families/hopper_experts/kernels.h"
#include "plan/problem.h"

namespace anyfp4::core::hopper_experts {

// A launch decodes one format. In FP8, a row of the intermediate must fit in a stage, and have room
// for its padding.
inline bool runs_in_one_launch(const Kernel& kernel, const Problem& problem) {
  const int64_t row_bytes = 2 * problem.down.columns;
  return problem.first.format == problem.down.format && problem.first.block == problem.down.block &&
         (!kernel.is_fp8() ||
          (row_bytes >= kFp8GroupColumns && row_bytes <= stage_bytes_to_quantize(kernel)));
}

}  // namespace anyfp4::core::hopper_experts
