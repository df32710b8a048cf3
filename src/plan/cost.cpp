#include "plan/cost.h"

namespace anyfp4::core {
namespace {

const Fitted kLaunchUs("plan: kLaunchUs", 1.3);
const Fitted kSortUs("plan: kSortUs", 2);
// Part of the three stays in L2.
const Fitted kQuantizeBytesPerValue("plan: kQuantizeBytesPerValue", 2.597);
// The rows are read, and half of their writing is hidden.
const Fitted kSumPasses("plan: kSumPasses", 1.5);

// With the writing of its rows.
double estimate_sum_us(const Plan& plan, const Problem& problem, const Device& device) {
  // An atomic sum only clears the output, beside the sort.
  if (plan.arithmetic.atomic_sum) {
    return 2 * static_cast<double>(problem.tokens * problem.down.rows) / device.bytes_per_us;
  }
  const double bytes = plan.load.slots * static_cast<double>(problem.down.rows) *
                       (has_bf16_partials(plan.arithmetic, problem.dtype) ? 2 : 4);
  return kLaunchUs + kSumPasses * bytes / device.bytes_per_us;
}

}  // namespace

double launch_us() { return kLaunchUs; }

double estimate_quantize_us(const Kernel& kernel, const WeightShape& shape, const Load& load,
                            const Device& device) {
  if (!kernel.quantizes()) return 0;
  return kLaunchUs + load.input_rows * static_cast<double>(shape.columns) * kQuantizeBytesPerValue /
                         device.bytes_per_us;
}

double estimate_passes_us(const Plan& plan, const Problem& problem, const Device& device,
                          const GemmEstimate& gemm_us) {
  const double first_us = gemm_us(plan.first, problem.first, plan.load, device);
  if (!problem.is_moe()) return first_us;
  return first_us + gemm_us(plan.down, problem.down, plan.load.of_down(), device) +
         (estimate_sum_us(plan, problem, device) + (plan.sorts ? kSortUs : 0.0));
}

}  // namespace anyfp4::core
