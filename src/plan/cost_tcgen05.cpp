// A grouped GEMM takes as long as its waves of tiles, or as its bytes.

#include "plan/cost.h"

namespace anyfp4::core {
namespace {

// These are guesses, since no such GPU has been timed. `anyfp4 tune` corrects the result.
constexpr double kLaunchesUs = 6;  // describing the groups, and a start that overlaps nothing
constexpr double kShareOfPeak = 0.5;
constexpr double kShareOfMemoryRate = 0.85;

}  // namespace

double estimate_tcgen05_us(const Launch& launch, const WeightShape& shape, const Load& load,
                           const Device& device) {
  const Kernel& kernel = *launch.kernel;
  const double tiles = static_cast<double>(launch.row_blocks(shape.rows)) * load.tiles;
  const double tile_flops =
      2.0 * launch.rows() * kernel.tokens * static_cast<double>(shape.columns);
  const double mma_us = std::ceil(tiles / device.sm_count) * device.sm_count * tile_flops /
                        (kShareOfPeak * device.flops_per_us_at(kernel.precision()));
  const double memory_us = load.experts * static_cast<double>(shape.stored_bytes()) /
                           (kShareOfMemoryRate * device.bytes_per_us);

  // An MoE's up GEMM, which has fewer rows of input than slots, quantizes a row for each slot. Its
  // BF16 sums are then written and read again for the activation.
  Load rows = load;
  rows.input_rows = load.slots;
  const double sums_bytes =
      load.input_rows < load.slots ? 4 * load.slots * static_cast<double>(shape.rows) : 0;
  return kLaunchesUs + estimate_quantize_us(kernel, shape, rows, device) +
         overlapped(mma_us, memory_us) + sums_bytes / device.bytes_per_us;
}

}  // namespace anyfp4::core
