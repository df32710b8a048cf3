#include "plan/family.h"

#include <climits>

#include "cuda/tiles.h"
#include "families/sm100/workspace.h"
#include "plan/cost.h"

namespace anyfp4::core::sm100 {
namespace {

// These describe the instances of gemm.cu, one for each input, and then dense.cu.
// name, tokens, strips, stages, row_warps, k_warps, registers, input
constexpr std::array kKernels = {
    Kernel{"sm100_mxfp8_128x128", 128, 1, 0, 8, 1, 168, InputFormat::kMxfp8},
    Kernel{"sm100_nvfp4_128x128", 128, 1, 0, 8, 1, 168, InputFormat::kNvfp4},
    Kernel{"sm100_mxfp4_128x128", 128, 1, 0, 8, 1, 168, InputFormat::kMxfp4},
    Kernel{"sm100_nvfp4_256x256", kPairTile, 2, 0, 8, 1, 255, InputFormat::kNvfp4},
};

// These are guesses, since no such GPU has been timed. `anyfp4 tune` corrects the result.
constexpr double kStartUs = 4;  // which overlaps nothing
constexpr double kDescribeUs = 2;
constexpr double kShareOfPeak = 0.5;
constexpr double kDenseShareOfPeak = 0.65;
constexpr double kShareOfMemoryRate = 0.85;

// As long as its waves of tiles, or as its bytes.
double estimate_gemm_us(const Launch& launch, const WeightShape& shape, const Load& load,
                        const Device& device) {
  const Kernel& kernel = *launch.kernel;
  const double tiles = static_cast<double>(ceil_div(shape.rows, launch.rows())) * load.tiles;
  const double tile_flops =
      2.0 * launch.rows() * kernel.tokens * static_cast<double>(shape.columns);
  const bool dense = is_dense(kernel);
  const int wave = dense ? ceil_div(device.sm_count, 2) : device.sm_count;
  const double share = dense ? kDenseShareOfPeak : kShareOfPeak;
  const double mma_us = std::ceil(tiles / wave) * wave * tile_flops /
                        (share * device.flops_per_us_at(kernel.precision()));
  const double memory_us = load.experts * static_cast<double>(shape.stored_bytes()) /
                           (kShareOfMemoryRate * device.bytes_per_us);

  // An MoE's up GEMM, which has fewer rows of input than slots, quantizes a row for each slot. Its
  // BF16 sums are then written and read again for the activation.
  Load rows = load;
  rows.input_rows = load.slots;
  const double sums_bytes =
      load.input_rows < load.slots ? 4 * load.slots * static_cast<double>(shape.rows) : 0;
  return kStartUs + (dense ? 0 : kDescribeUs) + estimate_quantize_us(kernel, shape, rows, device) +
         overlapped(mma_us, memory_us) + sums_bytes / device.bytes_per_us;
}

class Sm100Family final : public Family {
 public:
  std::vector<Kernel> kernels() const override { return {kKernels.begin(), kKernels.end()}; }
  Traits traits(const Kernel& kernel) const override {
    return {.serves = is_dense(kernel) ? Serves::kLinearOnly : Serves::kAllLayers,
            .only_layout = Layout::kBlackwell};
  }
  Proof proof() const override { return Proof::kCompiled; }

  Arithmetic arithmetic(const Kernel& kernel) const override {
    return {.input = kernel.input, .bf16_sums = true};
  }

  const char* device_refusal(const Kernel&, const Device& device) const override {
    if (!device.has_tcgen05()) return "it is for sm_100, sm_103 and sm_110";
    if (!device.has_family_image()) return "this build has no code for the GPU's family";
    if (!device.has_cutlass) return "this build was made without CUTLASS";
    return shared_memory_refusal(kLargeSharedBytes, device);
  }

  const char* refusal(const Kernel& kernel, const Problem& problem) const override {
    const auto scales = [&](const WeightShape& shape) {
      return round_up(std::max(shape.rows, problem.slots()), BlackwellLayout::kRowMultiple) *
             block_scales_in_row(kernel.input, shape.columns);
    };
    return std::max(scales(problem.first), scales(problem.down)) > INT_MAX
               ? "CUTLASS counts a matrix's scales in 32 bits"
               : nullptr;
  }

  Plan arrange(const Kernel& kernel, const Problem& problem, const Device&) const override {
    const Launch launch{
        .kernel = &kernel, .row_warps = kernel.row_warps, .shared_bytes = kLargeSharedBytes};
    return {launch, launch, expected_load(problem, kernel), problem.is_moe()};
  }

  double estimate_us(const Plan& plan, const Problem& problem,
                     const Device& device) const override {
    return estimate_passes_us(plan, problem, device, estimate_gemm_us);
  }

  size_t workspace_bytes(const Problem& problem, const Device& device) const override {
    const bool may_run = device.has_tcgen05() && problem.layout == Layout::kBlackwell &&
                         problem.precision != Precision::kA16;
    return may_run ? GroupedWorkspace(problem, device).bytes : 0;
  }
};

}  // namespace

const Family& family() {
  static const Sm100Family instance;
  return instance;
}

}  // namespace anyfp4::core::sm100
