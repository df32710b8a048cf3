#include "plan/explain.h"

#include "format/names.h"

namespace anyfp4::core {
namespace {

Report describe(const Launch& launch, int tile_tokens) {
  return {{"tile_rows", launch.rows()},
          {"tile_tokens", tile_tokens},
          {"k_splits", launch.k_warps},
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
  Report notes = Report::array();
  if (plan.precision != problem.precision) {
    notes.push_back(fmt::format("{0} is allowed, but runs at 16 bits: there is no {0} kernel",
                                name_of(problem.precision)));
  }
  if (!device.image_is_built) {
    notes.push_back(fmt::format("this build has no code for the GPU; it needs {}", device.image));
  }
  return {{"tokens", problem.tokens},
          {"kernel", plan.first.kernel->name},
          {"precision", name_of(plan.precision)},
          {"allowed_precision", name_of(problem.precision)},
          {"device", device.name},
          {"image", device.image},
          {"layout", name_of(problem.layout)},
          {"gemms", gemms},
          {"notes", notes},
          {"rejected", rejected}};
}

}  // namespace anyfp4::core
