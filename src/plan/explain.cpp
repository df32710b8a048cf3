#include "plan/explain.h"

#include "format/names.h"

namespace anyfp4::core {
namespace {

Report describe(const Launch& launch, int tile_tokens) {
  return {{"tile_rows", launch.rows()},
          {"tile_tokens", tile_tokens},
          {"k_splits", launch.k_warps * launch.k_blocks},
          {"shared_bytes", shared_bytes(launch, tile_tokens) + launch.spare_shared_bytes}};
}

std::string why_not(const Kernel& kernel, const Problem& problem, const Device& device,
                    const Plan& chosen, bool forced) {
  if (const char* reason = refusal(kernel, problem, device)) return reason;
  if (forced) return "another kernel was asked for";
  if (const char* reason = drawback(kernel, problem)) return reason;
  const double us = plan_for(kernel, problem, device).estimated_us;
  if (us <= chosen.estimated_us) return "it is estimated to be no faster";
  return fmt::format("it is estimated to take {:.2f} times as long", us / chosen.estimated_us);
}

// Why a layer that allows fewer bits runs at 16.
const char* why_16_bits(const Problem& problem, const Device& device, bool forced) {
  for (const Kernel& kernel : kKernels) {
    if (!kernel.is_fp8() || device_refusal(kernel, problem.layout, device) != nullptr) continue;
    if (const char* reason = refusal(kernel, problem, device)) return reason;
    return forced ? "that kernel was asked for"
                  : "that is estimated to be faster, or nearly as fast, at this size";
  }
  return "there is no kernel with fewer for this device";
}

Report notes_on(const Plan& plan, const Problem& problem, const Device& device, bool forced) {
  Report notes = Report::array();
  if (plan.precision == Precision::kA16 && problem.precision != Precision::kA16) {
    notes.push_back(fmt::format("{} is allowed, but runs at 16 bits: {}",
                                name_of(problem.precision), why_16_bits(problem, device, forced)));
  } else if (plan.precision != problem.precision) {
    notes.push_back("a4 is allowed, but runs at 8 bits: the GPU has no FP4 tensor cores");
  }
  if (plan.precision == Precision::kA8 && problem.first.format == Format::kNvfp4) {
    notes.push_back("NVFP4 weights, code x block scale, are rounded to FP8");
  }
  if (!device.image_is_built) {
    notes.push_back(fmt::format("this build has no code for the GPU; it needs {}", device.image));
  }
  return notes;
}

}  // namespace

Report explain(const Problem& problem, const Device& device, std::string_view forced) {
  const Plan plan = select_plan(problem, device, forced);
  Report gemms = Report::array({describe(plan.first, plan.tile_tokens)});
  if (problem.is_moe()) gemms.push_back(describe(plan.down, plan.tile_tokens));

  Report rejected = Report::object();
  for (const Kernel& kernel : kKernels) {
    if (&kernel == plan.first.kernel || (kernel.family == Family::kCpu) == device.is_gpu())
      continue;
    rejected[kernel.name] = why_not(kernel, problem, device, plan, !forced.empty());
  }
  return {{"tokens", problem.tokens},
          {"kernel", plan.first.kernel->name},
          {"precision", name_of(plan.precision)},
          {"allowed_precision", name_of(problem.precision)},
          {"device", device.name},
          {"image", device.image},
          {"layout", name_of(problem.layout)},
          {"gemms", gemms},
          {"notes", notes_on(plan, problem, device, !forced.empty())},
          {"rejected", rejected}};
}

}  // namespace anyfp4::core
