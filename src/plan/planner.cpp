#include "plan/planner.h"

#include <array>
#include <cmath>

#include "format/block_scaled.h"

namespace anyfp4::core {
namespace {

double handicapped_us(const Plan& plan) {
  return plan.estimated_us * handicap_of(plan.precision());
}

// Among those that would run such a layer if it had the layout that they need.
template <typename Predicate>
bool any_kernel_for(Problem problem, const Device& device, Predicate wanted) {
  const Layout own = problem.layout;
  return std::any_of(all_kernels().begin(), all_kernels().end(), [&](const Kernel& kernel) {
    const Traits traits = traits_of(kernel);
    problem.layout = problem.in_place ? own : traits.only_layout.value_or(own);
    return wanted(kernel, device.tuning[kernel].verdict) &&
           refusal(kernel, problem, device) == nullptr;
  });
}

const Kernel& last_resort(const Device& device) {
  return *std::find_if(all_kernels().rbegin(), all_kernels().rend(), [&](const Kernel& kernel) {
    return traits_of(kernel).on_gpu == device.is_gpu();
  });
}

}  // namespace

double handicap_of(Precision precision) {
  constexpr double kHandicap = 1.06;
  constexpr std::array kFactors = {1.0, kHandicap, kHandicap * kHandicap};
  return kFactors.at(static_cast<size_t>(precision));
}

Layout default_layout(const Problem& problem, const Device& device) {
  if (problem.in_place) return Layout::kBlackwell;
  if (!device.is_gpu()) return Layout::kPanel;
  // It mustn't depend on the weights' values, or layers of one shape couldn't exchange experts.
  const auto is_native_in = [&](Layout layout) {
    return any_kernel_for(problem, device, [&](const Kernel& kernel, Verdict verdict) {
      return is_block_scaled(kernel.input) && traits_of(kernel).only_layout == layout &&
             verdict == Verdict::kPassed;
    });
  };
  return is_native_in(Layout::kBlackwell) && !is_native_in(Layout::kTiled) ? Layout::kBlackwell
                                                                           : Layout::kTiled;
}

bool awaits_admission(const Problem& problem, const Device& device) {
  return any_kernel_for(problem, device, [](const Kernel& kernel, Verdict verdict) {
    return verdict == Verdict::kUntested && needs_admission(kernel);
  });
}

bool is_native_only_at_a8(Problem problem, const Device& device) {
  if (problem.precision != Precision::kA16) return false;
  problem.precision = Precision::kA8;
  return any_kernel_for(problem, device, [](const Kernel& kernel, Verdict verdict) {
    return verdict != Verdict::kDropped && is_block_scaled(kernel.input);
  });
}

size_t workspace_bytes(const Problem& problem, const Device& device) {
  validate_batch(problem);
  size_t bytes = 0;
  if (problem.tokens == 0) return bytes;
  for (const Kernel& kernel : all_kernels()) {
    // One kernel speaks for its family.
    if (kernel.row > 0 || traits_of(kernel).on_gpu != device.is_gpu()) continue;
    bytes = std::max(bytes, kernel.family->workspace_bytes(problem, device));
  }
  return bytes;
}

Plan plan_for(const Kernel& kernel, const Problem& problem, const Device& device) {
  const Family& family = *kernel.family;
  Problem batch = problem;
  batch.tokens = std::max<int64_t>(problem.tokens, 1);
  Plan plan = family.arrange(kernel, batch, device);
  plan.arithmetic = family.arithmetic(kernel);
  // The pieces of a shared expert are parts of K, which stay in FP32 at 16 bits.
  if (problem.shared > 1 && !kernel.quantizes()) plan.arithmetic.rounds_partials = false;
  plan.arithmetic.atomic_sum = problem.atomic_sum && atomic_sum_refusal(plan, problem) == nullptr;
  if (family.traits(kernel).last_resort) {
    plan.estimated_us = INFINITY;
  } else if (problem.tokens > 0) {
    plan.estimated_us = family.estimate_us(plan, problem, device) *
                        correction(device.tuning[kernel], plan.load.slots / plan.load.experts);
  }
  return plan;
}

Plan forced_plan(const Kernel& kernel, const Problem& problem, const Device& device) {
  validate_batch(problem);
  const char* substitute = kernel.family->substitute(kernel, problem);
  const Kernel& runs = substitute != nullptr ? find_kernel(substitute) : kernel;
  const char* reason = refusal(runs, problem, device);
  require(reason == nullptr, "{} can't run this on {}: {}", kernel.name, device.name, reason);
  return plan_for(runs, problem, device);
}

Plan select_plan(const Problem& problem, const Device& device, std::string_view forced) {
  validate_batch(problem);
  if (!forced.empty()) return forced_plan(find_kernel(forced), problem, device);
  const char* reason = refusal(last_resort(device), problem, device);
  require(reason == nullptr, "no kernel can run this on {}: {}", device.name, reason);
  Plan best = plan_for(last_resort(device), problem, device);
  for (const Kernel& kernel : all_kernels()) {
    if (refusal(kernel, problem, device) != nullptr) continue;
    if (drawback(kernel, problem, device) != nullptr) continue;
    const Plan plan = plan_for(kernel, problem, device);
    if (handicapped_us(plan) < handicapped_us(best)) best = plan;
  }
  return best;
}

}  // namespace anyfp4::core
