// A wgmma kernel takes as long as its busiest SM, or as its weights take to arrive.

#include "plan/cost.h"

namespace anyfp4::core {
namespace {

// All constants are fitted to an H100's times for every kernel and split, on 9 linear and 3 MoE
// layers at 12 to 4096 tokens.

// One warpgroup's step, in ns.
struct StepCosts {
  double mma;     // for each token
  double decode;  // with the instructions around it
  double alone;   // with no other warpgroup to fill its waits
  // The clock falls from 1.98 to 1.67 GHz within microseconds as the tensor cores get busy. This is
  // what that adds, as a share of the MMAs' time spread over all SMs.
  double throttling;
};
constexpr StepCosts k16BitCosts{0.952, 60.7, 141, 0.395};
constexpr StepCosts kFp8Costs{1.065, 96.4, 232, 0.503};
constexpr double kDecodeNsPerToken = 0.40;  // MMAs hold up the other instructions
constexpr double kAloneNsPerToken = 0.66;
constexpr double kSmBytesPerNs = 116;

constexpr double kLaunchUs = 1.6;
constexpr double kWarpgroupUs = 0.37;
constexpr double kLaterBlockUs = 2.5;  // to follow another on an SM, where blocks have one tile
constexpr double kClusterBlockUs = 0.16;
constexpr double kClusterBytesPerUs = 24e3;
constexpr double kExpertTileUs = 0.65;
constexpr double kExpertTokenUs = 0.0165;  // in a warpgroup's epilogue
constexpr double kQuantizeUs = 1.9;
constexpr double kQuantizeValuesPerUs = 2.7e6;
constexpr double kShareOfMemoryRate = 0.88;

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
  const double least_ns =
      std::max((costs.alone + kAloneNsPerToken * kernel.tokens) / kernel.k_warps,
               step_bytes / kSmBytesPerNs);
  const auto tile_us = [&](int busy) {
    return std::ceil(steps / launch.k_blocks) * std::max(busy * shared_ns, least_ns) / 1e3 +
           (load.gathered ? kExpertTileUs + busy * kExpertTokenUs * load.slots / load.tiles : 0);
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
  busiest_us += costs.throttling * static_cast<double>(ceil_div(shape.rows, kWarpgroupRows)) *
                load.tiles * steps * mma_ns / 1e3 / device.sm_count;

  const double memory_us = load.experts * static_cast<double>(shape.stored_bytes()) /
                           (kShareOfMemoryRate * device.bytes_per_us);
  const double quantize_us =
      kQuantizeUs + load.input_rows * static_cast<double>(shape.columns) / kQuantizeValuesPerUs;
  return kLaunchUs + kWarpgroupUs * kernel.warps() / 4 + (kernel.is_fp8() ? quantize_us : 0) +
         overlapped(busiest_us, memory_us);
}

}  // namespace anyfp4::core
