#include "plan/cost.h"

#include <cmath>
#include <numbers>

namespace anyfp4::core {
namespace {

// Fitted to an H100's times for every portable kernel, on 12 linear and 5 MoE layers at 1 to 8192
// tokens. The cycles are those of one of an SM's four schedulers.
constexpr double kLaunchUs = 1.3;
constexpr double kCyclesPerUs = 1750;
constexpr double kDecodeCycles = 104;   // to fetch and decode 16 x 64 weights
constexpr double kLoadCycles = 16;      // the same with nothing to decode; counted, not fitted
constexpr double kWarpCycles = 120;     // to start and end a warp
constexpr double kOutputCycles = 15;    // for each sum that a thread passes through the epilogue
constexpr double kLatencyCycles = 290;  // of a load, which a pipeline divides among its stages
constexpr double kL2BytesPerUsPerSm = 152.27e3;
// An MoE's blocks look up their tile and their rows before they can load anything.
constexpr double kGatheredDecode = 1.10;
constexpr double kGatheredPrefill = 1.12;
constexpr double kQuantizeBytesPerValue = 2.597;  // part of the three stays in L2
constexpr double kSumPasses = 1.5;  // the rows are read, and half of their writing is hidden

// The driver takes this much shared memory for each block.
constexpr int kReservedSharedBytes = 1024;

double blocks_of(const Launch& launch, const WeightShape& shape, const Load& load) {
  return static_cast<double>(ceil_div(shape.rows, launch.rows())) * load.tiles;
}

// How many tiles beyond its first an expert can expect. Its count is taken as normal, with the
// variance of chance and that of a router whose experts differ by a tenth.
double further_tiles(double mean, int tile_tokens) {
  const double deviation = std::sqrt(mean + mean * mean / 100);
  if (deviation > tile_tokens / 2.0) return mean / tile_tokens - 0.5;
  double tiles = std::max(std::floor((mean - 3 * deviation) / tile_tokens), 0.0);
  for (auto full = static_cast<int64_t>(tiles) + 1;; ++full) {
    const double z = (static_cast<double>(full * tile_tokens) + 0.5 - mean) / deviation;
    if (z > 3) return tiles;
    tiles += std::erfc(z / std::numbers::sqrt2) / 2;
  }
}

}  // namespace

Load expected_load(const Problem& problem, int tile_tokens) {
  const auto tokens = static_cast<double>(problem.tokens);
  if (!problem.is_moe()) return {tile_tokens, tokens, 1, std::ceil(tokens / tile_tokens), tokens};
  const auto experts = static_cast<double>(problem.experts);
  const auto routed = static_cast<double>(std::max(problem.routed_experts, problem.experts));
  const double slots = static_cast<double>(problem.slots()) * experts / routed;
  const double chosen = std::min(static_cast<double>(problem.top_k) / routed, 1.0);
  // One token's count is exact, and must not round up to an extra block.
  const double active = problem.tokens == 1 ? slots : experts * (1 - std::pow(1 - chosen, tokens));
  const double further =
      problem.tokens <= tile_tokens ? 0 : experts * further_tiles(slots / experts, tile_tokens);
  return {tile_tokens, slots, active, active + further, tokens, true};
}

double estimate_us(const Launch& launch, const WeightShape& shape, const Load& load,
                   const Device& device) {
  const Kernel& kernel = *launch.kernel;
  if (kernel.family == Family::kWgmma) return estimate_wgmma_us(launch, shape, load, device);
  if (kernel.family == Family::kExperts) return estimate_experts_us(launch, shape, load, device);
  if (kernel.family == Family::kTcgen05) return estimate_tcgen05_us(launch, shape, load, device);
  const bool decode = kernel.family == Family::kDecode;
  const int columns = decode ? kDecodeStepColumns : step_columns(kernel);
  const auto steps = static_cast<double>(ceil_div(shape.columns, columns * launch.k_warps));
  const double blocks = blocks_of(launch, shape, load);

  // Instructions. mma.sync and other work hardly overlap on an H100, so their cycles add.
  const double mma_cycles = 2 * 16 * 8 * 16 * 4 * kCyclesPerUs * device.sm_count /
                            device.flops_per_us_at(kernel.precision());
  const double tile_cycles = (kernel.is_native() ? kLoadCycles : kDecodeCycles) +
                             4 * ceil_div(kernel.tokens, 8) * mma_cycles;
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
  const double l2_us =
      (load.tiles * weight_bytes + x_bytes) / (kL2BytesPerUsPerSm * device.sm_count);

  // The last blocks run with too few others to hide their loads.
  const double us = kLaunchUs + overlapped(issue_us, overlapped(memory_us, l2_us)) +
                    steps * kLatencyCycles / kernel.stages / kCyclesPerUs;
  return (!load.gathered ? us : us * (decode ? kGatheredDecode : kGatheredPrefill)) +
         estimate_quantize_us(kernel, shape, load, device);
}

double estimate_quantize_us(const Kernel& kernel, const WeightShape& shape, const Load& load,
                            const Device& device) {
  if (!kernel.quantizes()) return 0;
  return kLaunchUs + load.input_rows * static_cast<double>(shape.columns) * kQuantizeBytesPerValue /
                         device.bytes_per_us;
}

double estimate_sum_us(const Kernel& kernel, const Problem& problem, const Load& load,
                       const Device& device) {
  const double bytes =
      load.slots * static_cast<double>(problem.down.rows) *
      (has_bf16_partials(kernel.arithmetic(problem.precision), problem.dtype) ? 2 : 4);
  return kLaunchUs + kSumPasses * bytes / device.bytes_per_us;
}

double estimate_per_slot_us(const Problem& problem, const Device& device) {
  const Load load = expected_load(problem, 1);
  return 2 * kLaunchUs +
         load.experts * static_cast<double>(problem.stored_bytes()) / device.bytes_per_us;
}

// With dependent launch, blocks go wherever the previous kernel first leaves room. If an SM holds
// more than its share of a grid, but not two grids' shares, the first SMs to come free take too
// many: that cost up to 45% on an H100. Holding each to its share avoids it.
int spare_shared_bytes(const Launch& launch, const WeightShape& shape, const Load& load,
                       const Device& device) {
  if (shared_limit(*launch.kernel) != kPortableSharedBytes) return 0;
  const int needed = shared_bytes(launch, load.tile_tokens) + kReservedSharedBytes;
  const int capacity =
      std::min({device.shared_bytes_per_sm / needed, device.threads_per_sm / launch.threads(),
                65536 / (launch.kernel->registers * launch.threads())});
  const double share = std::ceil(blocks_of(launch, shape, load) / device.sm_count);
  if (device.capability < 90 || capacity <= share || capacity >= 2 * share) return 0;
  return shared_bytes_to_admit(static_cast<int>(share), device) -
         shared_bytes(launch, load.tile_tokens);
}

int shared_bytes_to_admit(int blocks, const Device& device) {
  return device.shared_bytes_per_sm / (blocks + 1) + 128 - kReservedSharedBytes;
}

}  // namespace anyfp4::core
