#include "plan/planner.h"

#include <fmt/ranges.h>

#include <cmath>
#include <vector>

#include "layer/steps.h"
#include "plan/cost.h"
#include "plan/per_slot.h"

namespace anyfp4::core {
namespace {

// Fewer bits cost accuracy, so they must win by more than the estimates' own error.
constexpr double kHandicap = 1.06;

constexpr double kSortUs = 2;

// Splits K until the GPU is full and no warp runs long, since the last to finish run alone. On an
// H100 this is within 2% of the best arrangement, on average.
Launch arrange_decode(const Kernel& kernel, const WeightShape& shape, const Load& load,
                      const Device& device) {
  constexpr int kStripsThatFillAnSm = 24;
  constexpr int kMostSplits = 16;
  const int64_t most_steps = 8 * kernel.strips;
  const int64_t steps = ceil_div(shape.columns, kDecodeStepColumns);
  const double strips = static_cast<double>(ceil_div(shape.rows, kStripRows)) * load.tiles;
  Launch launch = smallest_launch(kernel);
  while (launch.k_warps < kMostSplits) {
    const Launch finer{&kernel, ceil_div(launch.row_warps, 2), 2 * launch.k_warps};
    const bool has_room =
        steps >= finer.k_warps && strips * finer.k_warps <= kStripsThatFillAnSm * device.sm_count;
    const bool runs_long = steps > most_steps * launch.k_warps;
    if (!(has_room || runs_long) || !fits(finer, load.tile_tokens, device)) break;
    launch = finer;
  }
  return launch;
}

// Whole tiles seldom fill the last wave. Taking a warpgroup from some of them makes more, and
// smaller. They must come last in every block's turn, so all tiles must be in one group.
int narrow_blocks(const Launch& launch, const WeightShape& shape, const Load& load,
                  const Device& device) {
  const auto tiles = static_cast<int64_t>(load.tiles);
  const int64_t waves = ceil_div(launch.row_blocks(shape.rows) * tiles, device.sm_count);
  if (launch.k_warps > 1 || tiles > most_tiles_in_group(*launch.kernel)) return 0;
  const int warpgroups = launch.rows() / kWarpgroupRows;
  const int64_t needed = ceil_div(shape.rows, kWarpgroupRows);
  const int64_t blocks = std::min(waves * device.sm_count / tiles, needed / (warpgroups - 1));
  return static_cast<int>(std::max<int64_t>(blocks * warpgroups - needed, 0));
}

Launch arrange_wgmma(const Kernel& kernel, const WeightShape& shape, const Load& load,
                     const Device& device) {
  Launch best = smallest_launch(kernel);
  if (load.gathered) return best;
  double best_us = estimate_us(best, shape, load, device);
  const auto consider = [&](int k_blocks, int narrow, double handicap) {
    Launch launch = smallest_launch(kernel);
    launch.k_blocks = k_blocks;
    launch.narrow_blocks = narrow;
    const double us = estimate_us(launch, shape, load, device);
    if (us * handicap >= best_us) return;
    best = launch;
    best_us = us;
  };
  // Narrow blocks win a tie, since they spread the work, unless they leave a warpgroup alone.
  if (const int narrow = narrow_blocks(best, shape, load, device); narrow > 0) {
    consider(1, narrow, best.rows() > 2 * kWarpgroupRows ? 0.999 : 1.001);
  }
  const int most = most_k_blocks(kernel, shape.columns);
  for (int k_blocks = 2; k_blocks <= most; k_blocks *= 2) consider(k_blocks, 0, 1);
  return best;
}

// Adds the launch's estimate to `total_us`.
Launch arrange(const Kernel& kernel, const WeightShape& shape, const Load& load,
               const Device& device, double& total_us) {
  Launch launch = kernel.family == Family::kDecode  ? arrange_decode(kernel, shape, load, device)
                  : kernel.family == Family::kWgmma ? arrange_wgmma(kernel, shape, load, device)
                                                    : smallest_launch(kernel);
  launch.spare_shared_bytes = spare_shared_bytes(launch, shape, load, device);
  total_us += estimate_us(launch, shape, load, device);
  return launch;
}

bool sorts(const Kernel& kernel, const Problem& problem) {
  if (!problem.is_moe() || kernel.family == Family::kPerSlot) return false;
  if (kernel.family == Family::kExperts || kernel.family == Family::kTcgen05) return true;
  const bool can_search = kernel.family != Family::kCpu && kernel.family != Family::kWgmma;
  return problem.tokens > 1 && (!can_search || problem.slots() > kMostSearchedSlots);
}

// FP8 must quantize between the GEMMs, and a launch decodes one format.
Fusion fusion(const Kernel& kernel, const Problem& problem) {
  if (kernel.family == Family::kPerSlot) return Fusion::kDownAndSum;
  const bool alike =
      problem.first.format == problem.down.format && problem.first.block == problem.down.block;
  return kernel.family == Family::kExperts && !kernel.is_fp8() && alike ? Fusion::kBothGemms
                                                                        : Fusion::kNone;
}

bool has_native_kernel(Problem problem, const Device& device, Verdict verdict) {
  problem.layout = Layout::kBlackwell;
  return std::any_of(kKernels.begin(), kKernels.end(), [&](const Kernel& kernel) {
    return kernel.is_native() && device.tuning[index_of(kernel)].verdict == verdict &&
           refusal(kernel, problem, device) == nullptr;
  });
}

const Kernel& find_kernel(std::string_view name) {
  for (const Kernel& kernel : kKernels) {
    if (kernel.name == name) return kernel;
  }
  std::vector<const char*> names;
  names.reserve(kKernels.size());
  for (const Kernel& kernel : kKernels) names.push_back(kernel.name);
  fail(ANYFP4_INVALID_ARGUMENT, "unknown kernel '{}': use one of {}", name, fmt::join(names, ", "));
}

const Kernel& last_resort(const Device& device) {
  static_assert(kKernels.front().family == Family::kCpu);
  static_assert(kKernels.back().family == Family::kScalar);
  return device.is_gpu() ? kKernels.back() : kKernels.front();
}

}  // namespace

double Plan::cost() const {
  constexpr std::array kFactors = {1.0, kHandicap, kHandicap * kHandicap};
  return estimated_us * kFactors.at(static_cast<size_t>(precision()));
}

Layout default_layout(const Problem& problem, const Device& device) {
  if (!device.is_gpu()) return Layout::kPanel;
  return has_native_kernel(problem, device, Verdict::kPassed) ? Layout::kBlackwell : Layout::kTiled;
}

bool awaits_admission(const Problem& problem, const Device& device) {
  return has_native_kernel(problem, device, Verdict::kUntested);
}

Plan plan_for(const Kernel& kernel, const Problem& problem, const Device& device) {
  const bool experts = kernel.family == Family::kExperts;
  Plan plan{.first = smallest_launch(kernel),
            .down = smallest_launch(kernel),
            .tile_tokens =
                experts ? kernel.tokens
                        : static_cast<int>(std::clamp<int64_t>(problem.tokens, 1, kernel.tokens)),
            .sorts = sorts(kernel, problem),
            .fusion = fusion(kernel, problem),
            .allowed = problem.precision};
  if (&kernel == &last_resort(device)) plan.estimated_us = INFINITY;
  if (&kernel == &last_resort(device) || problem.tokens == 0) return plan;

  Load load = expected_load(problem, plan.tile_tokens);
  if (kernel.family == Family::kPerSlot) {
    plan.first = arrange_per_slot_up(kernel, problem, device);
    plan.down = arrange_per_slot_down(kernel, problem, device);
    plan.estimated_us = estimate_per_slot_us(problem, device);
  } else {
    plan.first = arrange(kernel, problem.first, load, device, plan.estimated_us);
    if (problem.is_moe()) {
      load.input_rows = load.slots;
      plan.down = arrange(kernel, problem.down, load, device, plan.estimated_us);
      plan.estimated_us +=
          estimate_sum_us(kernel, problem, load, device) + (plan.sorts ? kSortUs : 0);
    }
  }
  plan.estimated_us *= correction(device.tuning[index_of(kernel)], load.slots / load.experts);
  return plan;
}

Plan select_plan(const Problem& problem, const Device& device, std::string_view forced) {
  validate_batch(problem);
  const Kernel& first_choice = forced.empty() ? last_resort(device) : find_kernel(forced);
  const char* reason = refusal(first_choice, problem, device);
  require(reason == nullptr, "{} {} run this on {}: {}", forced.empty() ? "no kernel" : forced,
          forced.empty() ? "can" : "can't", device.name, reason);
  Plan best = plan_for(first_choice, problem, device);
  if (!forced.empty()) return best;
  for (const Kernel& kernel : kKernels) {
    if (refusal(kernel, problem, device) != nullptr) continue;
    if (drawback(kernel, problem, device) != nullptr) continue;
    const Plan plan = plan_for(kernel, problem, device);
    if (plan.cost() < best.cost()) best = plan;
  }
  return best;
}

}  // namespace anyfp4::core
