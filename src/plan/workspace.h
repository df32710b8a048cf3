// How the passes that families share divide a call's workspace.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "pack/record_order.h"
#include "plan/plan.h"

namespace anyfp4::core {

struct WorkspaceNeeds {
  bool fp32_rows = false;  // between the steps, and so x is always copied
  bool quantizes = false;
  bool block_scales = false;
  std::optional<Records> records;  // instead, and then the intermediate is never in 16 bits
  bool quantizes_hidden_in_place = false;
  bool bf16_partials = false;
  bool input_row_for_each_slot = false;  // for a GEMM that can't gather
  int64_t spare_scale_rows = 0;
  int64_t parts_of_sums = 0;  // floats, for a linear layer that splits K
};

// Offsets in bytes.
struct WorkspaceLayout {
  WorkspaceLayout(const Problem& problem, const WorkspaceNeeds& needs);

  // Makes room at the end.
  size_t take(size_t count, size_t element_bytes) {
    return std::exchange(bytes, bytes + round_up(count * element_bytes, size_t{128}));
  }

  size_t input = 0;
  size_t quantized = 0;  // the input's rows, and later the hidden ones
  size_t row_scales = 0;
  size_t block_scales = 0;
  size_t tiles = 0;
  size_t slot_of_row = 0;
  size_t row_of_slot = 0;
  size_t tally = 0;
  size_t counters = 0;
  size_t hidden = 0;
  size_t partials = 0;
  size_t bytes = 0;
  bool copies_input;
};

// For GPU kernels that take 16 bits or, where the layer allows it, FP8.
inline WorkspaceLayout usual_workspace(const Problem& problem) {
  return {problem, {.quantizes = problem.precision != Precision::kA16}};
}

// What one of those kernels takes of that.
inline WorkspaceLayout usual_workspace(const Plan& plan, const Problem& problem) {
  return {problem,
          {.quantizes = plan.kernel().quantizes(),
           .bf16_partials = has_bf16_partials(plan.arithmetic, problem.dtype)}};
}

}  // namespace anyfp4::core
