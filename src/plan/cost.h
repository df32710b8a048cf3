// The parts of a layer's time that all families share. Estimates come from shapes alone.
#pragma once

#include <cmath>
#include <functional>

#include "plan/device.h"
#include "plan/fitted.h"
#include "plan/plan.h"

namespace anyfp4::core {

// Of a small kernel that overlaps the one before it.
double launch_us();

// Two limits at once. The 4-norm is close to the larger, but counts one that is nearly as large.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

// Nothing for a kernel that takes its input as it is.
double estimate_quantize_us(const Kernel& kernel, const WeightShape& shape, const Load& load,
                            const Device& device);

// One GEMM, with the quantizing of its input.
using GemmEstimate = std::function<double(const Launch& launch, const WeightShape& shape,
                                          const Load& load, const Device& device)>;

// A whole layer: its GEMMs and, for an MoE, the sort and the weighted sum.
double estimate_passes_us(const Plan& plan, const Problem& problem, const Device& device,
                          const GemmEstimate& gemm_us);

}  // namespace anyfp4::core
