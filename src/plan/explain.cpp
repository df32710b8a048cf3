#include "plan/explain.h"

#include "format/names.h"

namespace anyfp4::core {
namespace {

Report describe(const Launch& launch, int tile_tokens) {
  return {{"tile_rows", launch.rows()},
          {"tile_tokens", tile_tokens},
          {"k_splits", launch.k_warps * launch.k_blocks},
          {"shared_bytes", launch.shared_bytes}};
}

std::string why_not(const Kernel& kernel, const Problem& problem, const Device& device,
                    const Plan& chosen, std::string_view forced) {
  if (const char* reason = refusal(kernel, problem, device)) return reason;
  if (!forced.empty() && forced != kernel.name) return "another kernel was asked for";
  if (const char* reason = drawback(kernel, problem, device)) {
    const bool dropped = device.tuning[kernel].verdict == Verdict::kDropped;
    return fmt::format("{}{}", dropped ? "`anyfp4 tune` dropped it: " : "", reason);
  }
  const Plan plan = plan_for(kernel, problem, device);
  if (plan.estimated_us <= chosen.estimated_us) {
    return plan.precision() > chosen.precision()
               ? "it is estimated to gain too little for its error"
               : "it is estimated to be no faster";
  }
  return fmt::format("it is estimated to take {:.2f} times as long",
                     plan.estimated_us / chosen.estimated_us);
}

// Why a layer runs with more bits than it allows: the reason against the kernel that came closest.
std::string why_more_bits(const Plan& plan, const Problem& problem, const Device& device,
                          bool forced) {
  if (forced) return "that kernel was asked for";
  if (problem.batch_invariant && device.is_gpu()) return "the layer is batch-invariant";
  std::string reason = "there is no kernel with fewer for this device";
  Device with_cutlass = device;
  with_cutlass.has_cutlass = true;
  for (const Kernel& kernel : all_kernels()) {
    Problem suited = problem;
    suited.layout = traits_of(kernel).only_layout.value_or(Layout::kTiled);
    suited.scale_span = 0;
    if (kernel.precision() <= plan.precision() ||
        refusal(kernel, suited, with_cutlass) != nullptr) {
      continue;
    }
    const Verdict verdict = device.tuning[kernel].verdict;
    if (refusal(kernel, problem, device) == nullptr && verdict != Verdict::kDropped &&
        lean_drawback(kernel, problem, device) == nullptr &&
        (verdict == Verdict::kPassed || !needs_admission(kernel))) {
      return "that is estimated to be faster, or nearly as fast, at this size";
    }
    reason = needs_admission(kernel) && awaits_admission(problem, device)
                 ? "the native kernels await admission by `anyfp4 tune`"
                 : why_not(kernel, problem, device, plan, {});
  }
  return reason;
}

Report notes_on(const Plan& plan, const Problem& problem, const Device& device, bool forced) {
  Report notes = Report::array();
  if (plan.precision() != problem.precision) {
    notes.push_back(fmt::format("{} is allowed, but runs at {} bits: {}",
                                name_of(problem.precision), bits_of(plan.arithmetic.input),
                                why_more_bits(plan, problem, device, forced)));
  }
  if (plan.kernel().is_fp8() && problem.first.format == Format::kNvfp4) {
    notes.push_back("NVFP4 weights, code x block scale, are rounded to FP8");
  }
  if (plan.arithmetic.atomic_sum) {
    notes.push_back("experts' outputs are added up in BF16, in an order that varies between calls");
  } else if (problem.is_moe() && has_bf16_partials(plan.arithmetic, problem.dtype)) {
    notes.push_back("each expert's output is rounded to BF16 before the weighted sum");
  }
  if (problem.is_moe() && problem.atomic_sum && !plan.arithmetic.atomic_sum) {
    notes.push_back(fmt::format("an atomic sum is allowed, but the sum is in order: {}",
                                atomic_sum_refusal(plan, problem)));
  }
  if (!device.image_is_built) {
    notes.push_back(fmt::format("this build has no code for the GPU; it needs {}", device.image));
  }
  return notes;
}

}  // namespace

Plan plan_after_tune(Problem problem, const Device& device) {
  if (!awaits_admission(problem, device)) return select_plan(problem, device);
  const Device tuned = after_tune(device);
  problem.layout = default_layout(problem, tuned);
  return select_plan(problem, tuned);
}

Report explain(const Problem& problem, const Device& device, std::string_view forced) {
  const Plan plan = select_plan(problem, device, forced);
  Report gemms = Report::array({describe(plan.first, plan.load.tile_tokens)});
  if (problem.is_moe()) gemms.push_back(describe(plan.down, plan.load.tile_tokens));

  Report rejected = Report::object();
  for (const Kernel& kernel : all_kernels()) {
    if (&kernel == &plan.kernel() || traits_of(kernel).on_gpu != device.is_gpu()) continue;
    rejected[kernel.name] = why_not(kernel, problem, device, plan, forced);
  }
  return {{"tokens", problem.tokens},
          {"kernel", plan.kernel().name},
          {"precision", name_of(plan.precision())},
          {"allowed_precision", name_of(problem.precision)},
          {"device", device.name},
          {"image", device.image},
          {"layout", name_of(problem.layout)},
          {"gemms", gemms},
          {"notes", notes_on(plan, problem, device, !forced.empty())},
          {"rejected", rejected},
          {"kernel_after_tune",
           (forced.empty() ? plan_after_tune(problem, device) : plan).kernel().name}};
}

}  // namespace anyfp4::core
