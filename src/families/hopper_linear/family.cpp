#include "plan/family.h"

#include "families/hopper_experts/kernels.h"
#include "families/hopper_linear/kernels.h"
#include "plan/cost.h"
#include "plan/workspace.h"

namespace anyfp4::core::hopper_linear {
namespace {

// One warpgroup's step, in ns.
struct StepCosts {
  Fitted mma;       // for each token
  Fitted decode;    // with the instructions around it
  Fitted alone;     // with no other warpgroup to fill its waits
  Fitted lean_gap;  // of a lean one, with only one other to fill it
  // The clock falls as the GPU draws more power, so all SMs' work adds to the busiest one's time.
  // That is why long runs favour large tiles, which decode less, even if they fill the GPU worse.
  Fitted mma_power;  // for each token
  Fitted decode_power;
};
const StepCosts k16BitCosts{{"hopper_linear: k16BitCosts.mma", 1.06},
                            {"hopper_linear: k16BitCosts.decode", 61.7},
                            {"hopper_linear: k16BitCosts.alone", 135},
                            {"hopper_linear: k16BitCosts.lean_gap", 6},
                            {"hopper_linear: k16BitCosts.mma_power", 0.22},
                            {"hopper_linear: k16BitCosts.decode_power", 9.2}};
const StepCosts kFp8Costs{
    {"hopper_linear: kFp8Costs.mma", 1.05},       {"hopper_linear: kFp8Costs.decode", 104.7},
    {"hopper_linear: kFp8Costs.alone", 125},      {"hopper_linear: kFp8Costs.lean_gap", 26},
    {"hopper_linear: kFp8Costs.mma_power", 0.44}, {"hopper_linear: kFp8Costs.decode_power", 7.5}};
// MMAs hold up the other instructions.
const Fitted kDecodeNsPerToken("hopper_linear: kDecodeNsPerToken", 0.434);
// Of a GEMM's time, since a third warpgroup or a second block shares the power of loading x.
const Fitted kLeanSaving("hopper_linear: kLeanSaving", 0.015);
const Fitted kPairSaving("hopper_linear: kPairSaving", 0.015);
// Of the time to quantize a row, if that is done under the MMAs.
const Fitted kLaterSaving("hopper_linear: kLaterSaving", 0.4);
const Fitted kSmBytesPerNs("hopper_linear: kSmBytesPerNs", 111);

const Fitted kLaunchUs("hopper_linear: kLaunchUs", 1.43);
// A block of half an SM starts under the kernel before, but its short ring sets its pace.
const Fitted kHalfLaunchUs("hopper_linear: kHalfLaunchUs", 0.3);
const Fitted kHalfStepNs("hopper_linear: kHalfStepNs", 105);
const Fitted kWarpgroupUs("hopper_linear: kWarpgroupUs", 0.18);
// To follow another on an SM, where blocks have one tile.
const Fitted kLaterBlockUs("hopper_linear: kLaterBlockUs", 3.1);
const Fitted kClusterBlockUs("hopper_linear: kClusterBlockUs", 0.11);
const Fitted kClusterBytesPerUs("hopper_linear: kClusterBytesPerUs", 26.6e3);
const Fitted kShareOfMemoryRate("hopper_linear: kShareOfMemoryRate", 0.93);

// A cluster lies within one group of 16 or 18 SMs, so those of 4 or 8 reach 120 of an H100's 132.
int usable_sms(const Launch& launch, const Device& device) {
  return launch.k_blocks > 2 ? device.sm_count * 10 / 11 : device.sm_count;
}

// As long as its busiest SM, or as its weights take to arrive.
double estimate_gemm_us(const Launch& launch, const WeightShape& shape, const Load& load,
                        const Device& device) {
  const Kernel& kernel = *launch.kernel;
  const StepCosts& costs = kernel.is_fp8() ? kFp8Costs : k16BitCosts;
  const int warpgroups = launch.rows() / kWarpgroupRows;
  const auto steps = static_cast<double>(ceil_div(shape.columns, step_columns(kernel)));
  const double mma_ns = costs.mma * kernel.tokens;
  const double shared_ns = std::max(mma_ns, costs.decode + kDecodeNsPerToken * kernel.tokens);
  const int step_bytes = kernel.tokens * kInputRowBytes +
                         kernel.row_warps * step_columns(kernel) / 64 * kWeightTileBytes;
  const auto tile_us = [&](int busy) {
    const double gap_ns = is_lean(kernel) && busy < warpgroups ? costs.lean_gap : 0.0;
    const double own_ns =
        busy * kernel.k_warps == 1 ? costs.alone + mma_ns : busy * (shared_ns + gap_ns);
    return std::ceil(steps / launch.k_blocks) * std::max(own_ns, step_bytes / kSmBytesPerNs) / 1e3;
  };
  const auto waves_of = [&](int64_t blocks) {
    return std::ceil(static_cast<double>(blocks * launch.k_blocks) * load.tiles /
                     usable_sms(launch, device));
  };

  const double waves = waves_of(row_blocks(launch, shape.rows));
  const double wide_waves = waves_of(row_blocks(launch, shape.rows) - launch.narrow_blocks);
  double busiest_us =
      wide_waves * tile_us(warpgroups) + (waves - wide_waves) * tile_us(warpgroups - 1);
  const double turns = std::ceil(waves / blocks_to_an_sm(kernel));
  const bool half = blocks_to_an_sm(kernel) > 1;
  if (half) {
    busiest_us =
        std::max(busiest_us, turns * std::ceil(steps / launch.k_blocks) * kHalfStepNs / 1e3);
  }
  if (launch.k_blocks > 1) {
    const double sent_bytes = launch.rows() * kernel.tokens * 4 * (1 - 1.0 / launch.k_blocks);
    busiest_us += waves * (kClusterBlockUs * launch.k_blocks + sent_bytes / kClusterBytesPerUs);
  }
  if (launch.k_blocks * launch.k_warps > 1) busiest_us += (turns - 1) * kLaterBlockUs;
  const double all_steps =
      static_cast<double>(ceil_div(shape.rows, kWarpgroupRows)) * load.tiles * steps;
  busiest_us +=
      all_steps * (costs.mma_power * kernel.tokens + costs.decode_power) / 1e3 / device.sm_count;
  const bool paired = is_paired(launch, shape.rows, shape.columns, static_cast<int64_t>(load.tiles),
                                device.sm_count);
  busiest_us *= 1 - (is_lean(kernel) ? kLeanSaving : 0.0) - (paired ? kPairSaving : 0.0);

  const double quantize_us = estimate_quantize_us(kernel, shape, load, device) *
                             (1 - kLaterSaving * launch.later_tiles / load.tiles);
  const double memory_us = load.experts * static_cast<double>(shape.stored_bytes()) /
                           (kShareOfMemoryRate * device.bytes_per_us);
  return (half ? kHalfLaunchUs : kLaunchUs) + kWarpgroupUs * kernel.warps() / 4 + quantize_us +
         overlapped(busiest_us, memory_us);
}

// Whole tiles seldom fill the last wave. Taking a warpgroup from some of them makes more, and
// smaller. They must come last in every block's turn, so all tiles must be in one group.
int narrow_blocks(const Launch& launch, const WeightShape& shape, const Load& load,
                  const Device& device) {
  const auto tiles = static_cast<int64_t>(load.tiles);
  const int64_t waves = ceil_div(row_blocks(launch, shape.rows) * tiles, device.sm_count);
  if (launch.k_warps > 1 || tiles > most_tiles_in_group(*launch.kernel)) return 0;
  const int warpgroups = launch.rows() / kWarpgroupRows;
  const int64_t needed = ceil_div(shape.rows, kWarpgroupRows);
  const int64_t blocks = std::min(waves * device.sm_count / tiles, needed / (warpgroups - 1));
  return static_cast<int>(std::max<int64_t>(blocks * warpgroups - needed, 0));
}

// All but the groups of the first wave, if the quantizing warps can keep ahead of the MMAs.
int later_tiles(const Launch& launch, const WeightShape& shape, const Load& load,
                const Device& device) {
  // Beside busy tensor cores, with a margin: a warp's time for a row, and for each of its columns.
  constexpr double kRowNs = 2900;
  constexpr double kColumnNs = 0.63;
  const Kernel& kernel = *launch.kernel;
  const auto columns = static_cast<double>(shape.columns);
  const double mmas_ns = static_cast<double>(ceil_div(shape.rows, kWarpgroupRows)) * columns /
                         step_columns(kernel) * (kFp8Costs.mma + kFp8Costs.mma_power);
  const bool keeps_ahead = kRowNs + kColumnNs * columns <= kQuantizingWarps * mmas_ns;
  // Each warp takes one ticket more than it gets rows.
  const bool countable = load.slots + kQuantizingWarps * device.sm_count <= kMostTickets;
  if (!can_quantize(kernel) || launch.k_blocks > 1 || !keeps_ahead || !countable) return 0;
  const auto tiles = static_cast<int>(load.tiles);
  const auto in_a_wave =
      static_cast<int>(ceil_div(device.sm_count, row_blocks(launch, shape.rows)));
  return std::max(tiles - round_up(in_a_wave, tiles_in_group(kernel, tiles, 1)), 0);
}

Launch arrange_gemm(const Kernel& kernel, const WeightShape& shape, const Load& load,
                    const Device& device) {
  const Launch plain{.kernel = &kernel,
                     .row_warps = kernel.row_warps,
                     .k_warps = kernel.k_warps,
                     .shared_bytes = WgmmaLayout(kernel).bytes};
  Launch best = plain;
  double best_us = estimate_gemm_us(best, shape, load, device);
  const auto consider = [&](int k_blocks, int narrow, double handicap) {
    Launch launch = plain;
    launch.k_blocks = k_blocks;
    launch.narrow_blocks = narrow;
    const double us = estimate_gemm_us(launch, shape, load, device);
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
  best.later_tiles = later_tiles(best, shape, load, device);
  return best;
}

class HopperLinearFamily final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }

  Traits traits(const Kernel&) const override {
    return {.serves = Serves::kLinearOnly, .only_layout = Layout::kTiled};
  }

  Proof proof() const override { return Proof::kRan; }
  Arithmetic arithmetic(const Kernel& kernel) const override { return {kernel.input}; }

  const char* device_refusal(const Kernel& kernel, const Device& device) const override {
    if (device.capability != 90) return "it is for sm_90";
    if (device.image != "sm_90") return "this build has no code for sm_90";
    return shared_memory_refusal(WgmmaLayout(kernel).bytes, device);
  }

  const char* refusal(const Kernel&, const Problem&) const override { return nullptr; }

  // The experts kernel for the same input whose tile is nearest in tokens.
  const char* substitute(const Kernel& kernel, const Problem& problem) const override {
    if (!problem.is_moe()) return nullptr;
    const auto distance = [&](const Kernel& other) {
      return std::pair(other.input != kernel.input, std::abs(other.tokens - kernel.tokens));
    };
    return std::ranges::min_element(hopper_experts::kKernels, {}, distance)->name;
  }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device& device) const override {
    const Load load = expected_load(problem, kernel);
    const Launch launch = arrange_gemm(kernel, problem.first, load, device);
    return {launch, launch, load};
  }

  double estimate_us(const Plan& plan, const Problem& problem,
                     const Device& device) const override {
    return estimate_gemm_us(plan.first, problem.first, plan.load, device);
  }

  size_t workspace_bytes(const Problem& problem, const Device& device) const override {
    if (device.capability != 90 || problem.layout != Layout::kTiled || problem.is_moe()) return 0;
    return usual_workspace(problem).bytes;
  }

  size_t used_workspace_bytes(const Plan& plan, const Problem& problem,
                              const Device&) const override {
    return usual_workspace(plan, problem).bytes;
  }
};

}  // namespace

const Family& family() {
  static const HopperLinearFamily instance;
  return instance;
}

}  // namespace anyfp4::core::hopper_linear
