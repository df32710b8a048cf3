// A wgmma kernel takes as long as its busiest SM, or as its weights take to arrive.

#include "plan/cost.h"

namespace anyfp4::core {
namespace {

// All constants are fitted to an H100's times for every kernel and split, on 11 linear
// layers at 3 to 8192 tokens.

// One warpgroup's step, in ns.
struct StepCosts {
  double mma;     // for each token
  double decode;  // with the instructions around it
  double alone;   // with no other warpgroup to fill its waits
  // The clock falls as the GPU draws more power, so all SMs' work adds to the busiest one's time.
  // That is why long runs favour large tiles, which decode less, even if they fill the GPU worse.
  double mma_power;  // for each token
  double decode_power;
};
constexpr StepCosts k16BitCosts{1.06, 61.7, 135, 0.22, 9.2};
constexpr StepCosts kFp8Costs{1.05, 104.7, 220, 0.44, 7.5};
constexpr double kDecodeNsPerToken = 0.434;  // MMAs hold up the other instructions
constexpr double kSmBytesPerNs = 111;

constexpr double kLaunchUs = 2.2;
constexpr double kWarpgroupUs = 0.18;
constexpr double kLaterBlockUs = 3.1;  // to follow another on an SM, where blocks have one tile
constexpr double kClusterBlockUs = 0.11;
constexpr double kClusterBytesPerUs = 26.6e3;
constexpr double kShareOfMemoryRate = 0.874;

// A cluster lies within one group of 16 or 18 SMs, so those of 4 or 8 reach 120 of an H100's 132.
int usable_sms(const Launch& launch, const Device& device) {
  return launch.k_blocks > 2 ? device.sm_count * 10 / 11 : device.sm_count;
}

}  // namespace

double estimate_wgmma_us(const Launch& launch, const WeightShape& shape, const Load& load,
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
    const double own_ns = busy * kernel.k_warps == 1 ? costs.alone + mma_ns : busy * shared_ns;
    return std::ceil(steps / launch.k_blocks) * std::max(own_ns, step_bytes / kSmBytesPerNs) / 1e3;
  };
  const auto waves_of = [&](int64_t row_blocks) {
    return std::ceil(static_cast<double>(row_blocks * launch.k_blocks) * load.tiles /
                     usable_sms(launch, device));
  };

  const double waves = waves_of(launch.row_blocks(shape.rows));
  const double wide_waves = waves_of(launch.row_blocks(shape.rows) - launch.narrow_blocks);
  double busiest_us =
      wide_waves * tile_us(warpgroups) + (waves - wide_waves) * tile_us(warpgroups - 1);
  if (launch.k_blocks > 1) {
    const double sent_bytes = launch.rows() * kernel.tokens * 4 * (1 - 1.0 / launch.k_blocks);
    busiest_us += waves * (kClusterBlockUs * launch.k_blocks + sent_bytes / kClusterBytesPerUs);
  }
  if (launch.k_blocks * launch.k_warps > 1) busiest_us += (waves - 1) * kLaterBlockUs;
  const double all_steps =
      static_cast<double>(ceil_div(shape.rows, kWarpgroupRows)) * load.tiles * steps;
  busiest_us +=
      all_steps * (costs.mma_power * kernel.tokens + costs.decode_power) / 1e3 / device.sm_count;

  const double memory_us = load.experts * static_cast<double>(shape.stored_bytes()) /
                           (kShareOfMemoryRate * device.bytes_per_us);
  return kLaunchUs + kWarpgroupUs * kernel.warps() / 4 +
         estimate_quantize_us(kernel, shape, load, device) + overlapped(busiest_us, memory_us);
}

}  // namespace anyfp4::core
