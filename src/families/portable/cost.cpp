#include "families/portable/cost.h"

#include "cuda/occupancy.h"
#include "cuda/tiles.h"
#include "families/portable/kernels.h"
#include "plan/cost.h"

namespace anyfp4::core::portable {
namespace {

// The cycles are those of one of an SM's four schedulers.
constexpr double kCyclesPerUs = 1750;
constexpr double kLoadCycles = 16;  // to fetch 16 x 64 weights that need no decoding; counted
const Fitted kDecodeCycles("portable: kDecodeCycles", 104);  // to fetch and decode them
// The same where no other MMAs of the warp are there to hide its latencies.
const Fitted kWideDecodeCycles("portable: kWideDecodeCycles", 135);
const Fitted kWarpCycles("portable: kWarpCycles", 120);  // to start and end a warp
// For each sum that a thread passes through the epilogue.
const Fitted kOutputCycles("portable: kOutputCycles", 15);
// Of a load, which a pipeline divides among its stages.
const Fitted kLatencyCycles("portable: kLatencyCycles", 290);
const Fitted kL2BytesPerUsPerSm("portable: kL2BytesPerUsPerSm", 152.27e3);
// No H100 kernel comes near that rate, so its fit is no limit for the block-scaled MMAs, which
// would. Theirs is a guess: one sector a cycle.
constexpr double kSectorBytesPerUsPerSm = 32 * kCyclesPerUs;
// An MoE's blocks look up their tile and their rows before they can load anything.
const Fitted kGatheredDecode("portable: kGatheredDecode", 1.10);
const Fitted kGatheredPrefill("portable: kGatheredPrefill", 1.12);

double blocks_of(const Launch& launch, const WeightShape& shape, const Load& load) {
  return static_cast<double>(ceil_div(shape.rows, launch.rows())) * load.tiles;
}

bool is_wide(const Kernel& kernel) { return kernel.tokens == WideLayout::kTokens; }

double fetch_cycles(const Kernel& kernel) {
  if (is_block_scaled(kernel.input)) return kLoadCycles;
  return is_wide(kernel) ? kWideDecodeCycles : kDecodeCycles;
}

// The tokens that a block multiplies. Among an MoE's many blocks the mean counts.
double width_of(const Kernel& kernel, const Load& load) {
  if (is_block_scaled(kernel.input)) return kernel.tokens;
  const double step =
      is_wide(kernel) && load.slots > 112 * load.tiles ? kWideWidthStep : kWidthStep;
  const double width = load.gathered ? (load.slots + load.experts * step / 2) / load.tiles
                                     : std::ceil(load.slots / step) * step;
  return std::min<double>(std::max(width, step), round_up(kernel.tokens, 8));
}

double estimate_us(bool decode, const Launch& launch, const WeightShape& shape, const Load& load,
                   const Device& device) {
  const Kernel& kernel = *launch.kernel;
  const int columns = decode ? kDecodeStepColumns : step_columns(kernel);
  const auto steps = static_cast<double>(ceil_div(shape.columns, columns * launch.k_warps));
  const double blocks = blocks_of(launch, shape, load);

  // Instructions. mma.sync and other work hardly overlap on an H100, so their cycles add.
  const double mma_cycles = 2 * 16 * 8 * 16 * 4 * kCyclesPerUs * device.sm_count /
                            device.flops_per_us_at(kernel.precision());
  const double tile_cycles = fetch_cycles(kernel) + width_of(kernel, load) / 2 * mma_cycles;
  const double tokens = std::min<double>(load.tile_tokens, load.slots / load.tiles);
  const double warp_cycles = steps * kernel.strips * columns / 64 * tile_cycles + kWarpCycles +
                             kOutputCycles * kernel.strips * kStripRows * tokens / 32;
  const double warps = std::ceil(blocks / device.sm_count) * launch.row_warps * launch.k_warps;
  const double issue_us = std::ceil(warps / 4) * warp_cycles / kCyclesPerUs;

  // Bytes. Decode's x comes through L1.
  const auto weight_bytes = static_cast<double>(shape.stored_bytes());
  const double memory_us = load.experts * weight_bytes / device.bytes_per_us;
  const double x_bytes =
      decode ? 0 : blocks * tokens * bits_of(kernel.input) / 8 * static_cast<double>(shape.columns);
  const double l2_rate =
      is_block_scaled(kernel.input) ? kSectorBytesPerUsPerSm : kL2BytesPerUsPerSm;
  const double l2_us = (load.tiles * weight_bytes + x_bytes) / (l2_rate * device.sm_count);

  // The last blocks run with too few others to hide their loads.
  const double us = launch_us() + overlapped(issue_us, overlapped(memory_us, l2_us)) +
                    steps * kLatencyCycles / kernel.stages / kCyclesPerUs;
  return (!load.gathered ? us : us * (decode ? kGatheredDecode : kGatheredPrefill)) +
         estimate_quantize_us(kernel, shape, load, device);
}

}  // namespace

double estimate_decode_us(const Launch& launch, const WeightShape& shape, const Load& load,
                          const Device& device) {
  return estimate_us(true, launch, shape, load, device);
}

double estimate_prefill_us(const Launch& launch, const WeightShape& shape, const Load& load,
                           const Device& device) {
  return estimate_us(false, launch, shape, load, device);
}

// With dependent launch, blocks go wherever the previous kernel first leaves room. If an SM holds
// more than its share of a grid, but not two grids' shares, the first SMs to come free take too
// many: that cost up to 45% on an H100. Holding each to its share avoids it.
Launch spread_evenly(Launch launch, const WeightShape& shape, const Load& load,
                     const Device& device) {
  const int capacity =
      std::min({device.shared_bytes_per_sm / (launch.shared_bytes + kReservedSharedBytes),
                device.threads_per_sm / launch.threads(),
                65536 / (launch.kernel->registers * launch.threads())});
  const double share = std::ceil(blocks_of(launch, shape, load) / device.sm_count);
  if (device.capability >= 90 && capacity > share && capacity < 2 * share) {
    launch.shared_bytes = shared_bytes_to_admit(static_cast<int>(share), device);
  }
  return launch;
}

}  // namespace anyfp4::core::portable
