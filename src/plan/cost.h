// A model of how long a GPU kernel takes, from shapes alone.
#pragma once

#include <cmath>

#include "plan/device.h"
#include "plan/kernels.h"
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
};

Load expected_load(const Problem& problem, int tile_tokens);

// Two limits at once. The 4-norm is close to the larger, but counts one that is nearly as large.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

double estimate_us(const Launch& launch, const WeightShape& shape, const Load& load,
                   const Device& device);

// An MoE's sum, with the writing of its rows.
double estimate_sum_us(const Kernel& kernel, const Problem& problem, const Load& load,
                       const Device& device);

// A whole layer.
double estimate_per_slot_us(const Problem& problem, const Device& device);

// The parts of estimate_us(). Each kernel's includes quantizing its input, if it does.
double estimate_quantize_us(const Kernel& kernel, const WeightShape& shape, const Load& load,
                            const Device& device);
double estimate_tcgen05_us(const Launch& launch, const WeightShape& shape, const Load& load,
                           const Device& device);
double estimate_experts_us(const Launch& launch, const WeightShape& shape, const Load& load,
                           const Device& device);
double estimate_wgmma_us(const Launch& launch, const WeightShape& shape, const Load& load,
                         const Device& device);

// Shared memory to ask for beyond need, so that the blocks spread evenly over the SMs.
int spare_shared_bytes(const Launch& launch, const WeightShape& shape, const Load& load,
                       const Device& device);

// The least shared memory for a block with which an SM takes no more than `blocks` of them.
int shared_bytes_to_admit(int blocks, const Device& device);

}  // namespace anyfp4::core
