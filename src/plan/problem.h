// One call of one layer, as far as choosing its kernels is concerned.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/error.h"
#include "base/math.h"
#include "format/weight.h"

namespace anyfp4::core {

struct Problem {
  WeightShape first;    // a linear layer, or an expert's gate and up together
  WeightShape down;     // MoE only
  int64_t experts = 0;  // 0 for a linear layer
  Layout layout = Layout::kTiled;
  bool in_place = false;      // the weights are the caller's arrays, which have no padding
  bool in_halves = false;     // and have all of an expert's up rows before its gate rows
  bool scales_input = false;  // by a pre_quant_scale
  int scale_span = 0;         // see pack/packed.h
  int lean = 0;               // see pack/lean.h
  Precision precision = Precision::kA16;
  bool batch_invariant = false;
  bool atomic_sum = false;  // is allowed
  bool has_down_bias = false;
  bool activates = false;  // these two are for a linear layer that ends in an activation
  bool gated = false;
  int64_t shared = 0;  // the last experts, which every token takes. `top_k` counts them too

  int64_t tokens = 0;
  int64_t top_k = 1;
  int64_t routed_experts = 0;  // on all ranks, where an expert map tells
  Dtype dtype = Dtype::kBf16;
  bool adapted = false;  // the call has an Adapter

  bool operator==(const Problem&) const = default;
  bool is_moe() const { return experts > 0; }
  int64_t outputs() const { return is_moe() ? down.rows : first.rows / (gated ? 2 : 1); }
  int64_t slots() const { return tokens * top_k; }
  // An expert's.
  int64_t stored_bytes() const { return first.stored_bytes() + down.stored_bytes(); }
  int64_t products_per_token() const {
    return top_k * (first.rows * first.columns + down.rows * down.columns);
  }
};

inline void validate_batch(const Problem& problem) {
  require(problem.tokens >= 0, "tokens must not be negative, but is {}", problem.tokens);
  require(problem.top_k >= 1 && problem.top_k <= kMaxDimension, "top_k must be 1 to {}, not {}",
          kMaxDimension, problem.top_k);
  require(problem.tokens <= kMaxDimension / problem.top_k,
          "{} tokens x top_k {} is more than a call's limit of {}", problem.tokens, problem.top_k,
          kMaxDimension);
}

// The most token tiles that any routing can make: an expert's first slot costs a whole one.
inline int64_t most_tiles(const Problem& problem, int tile_tokens, bool sorted) {
  if (!problem.is_moe()) return ceil_div(problem.tokens, tile_tokens);
  if (!sorted) return problem.slots();
  const int64_t part_full = std::min(problem.experts, problem.slots());
  return part_full + (problem.slots() - part_full) / tile_tokens;
}

}  // namespace anyfp4::core
