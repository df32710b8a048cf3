// How one kernel runs one problem.
#pragma once

#include "plan/kernel.h"
#include "plan/problem.h"

namespace anyfp4::core {

// What a problem's routing is expected to give, if it is uniform.
struct Load {
  int tile_tokens = 0;
  double slots = 0;
  double experts = 0;  // that have a token
  double tiles = 0;
  double input_rows = 0;
  bool gathered = false;

  // An MoE's second GEMM reads a row for each slot.
  Load of_down() const { return {tile_tokens, slots, experts, tiles, slots, gathered}; }
};

Load expected_load(const Problem& problem, int tile_tokens);

// A tile is no wider than the batch.
inline Load expected_load(const Problem& problem, const Kernel& kernel) {
  return expected_load(problem, static_cast<int>(std::min<int64_t>(problem.tokens, kernel.tokens)));
}

struct Plan {
  Launch first;
  Launch down;  // MoE only; the same kernel as `first`
  Load load;
  bool sorts = false;

  // The planner fills these in.
  Arithmetic arithmetic;
  double estimated_us = 0;  // for ranking kernels, not a promise

  const Kernel& kernel() const { return *first.kernel; }

  // What runs; never lower than the problem allows.
  Precision precision() const { return kernel().precision(); }
};

// `arrange` gives a GEMM's Launch, from its shape and its load.
template <typename Arrange>
Plan plan_each_gemm(const Problem& problem, const Load& load, bool sorts, Arrange arrange) {
  const Launch first = arrange(problem.first, load);
  return {first, problem.is_moe() ? arrange(problem.down, load.of_down()) : first, load, sorts};
}

}  // namespace anyfp4::core
