// Hopper's MoE kernels take as long as their MMAs and epilogues, or as their bytes.

#include "plan/cost.h"

namespace anyfp4::core {
namespace {

// All constants are fitted to an H100's times, on 8 layers at 4 to 8192 tokens.

// One warpgroup's step, in ns.
constexpr double k16BitDecodeNs = 55;
constexpr double kFp8DecodeNs = 121;
constexpr double kDecodeNsPerToken = 0.73;  // MMAs hold up the other instructions
constexpr double kMmaNsPerToken = 1.16;

constexpr double kEpilogueNs = 122;  // of a warpgroup
constexpr double kEpilogueNsPerToken = 2.76;
constexpr double kLaunchUs = 1.02;
constexpr double kTailJobs = 0.62;
constexpr double kShareOfMemoryRate = 0.952;
constexpr double kShareInShortRuns = 0.774;  // where a stage has 64 columns

}  // namespace

double estimate_experts_us(const Launch& launch, const WeightShape& shape, const Load& load,
                           const Device& device) {
  const Kernel& kernel = *launch.kernel;
  const double decode_ns = kernel.is_fp8() ? kFp8DecodeNs : k16BitDecodeNs;
  const double multiple = kernel.token_multiple();
  const double width = std::max(multiple, (load.slots + load.experts * multiple / 2) / load.tiles);
  const double step_ns = overlapped(decode_ns + kDecodeNsPerToken * width, kMmaNsPerToken * width);
  const auto steps = static_cast<double>(ceil_div(shape.columns, step_columns(kernel)));
  const double job_us = static_cast<double>(launch.rows()) / kWarpgroupRows *
                        (steps * step_ns + kEpilogueNs + kEpilogueNsPerToken * width) / 1e3;
  const double jobs = static_cast<double>(launch.row_blocks(shape.rows)) * load.tiles;
  const double busy_us = job_us * std::max(jobs / device.sm_count, 1.0);

  const double share = experts_stage_steps(kernel) * step_columns(kernel) > 64 ? kShareOfMemoryRate
                                                                               : kShareInShortRuns;
  const double memory_us =
      load.experts * static_cast<double>(shape.stored_bytes()) / (share * device.bytes_per_us);
  return kLaunchUs + kTailJobs * job_us + overlapped(busy_us, memory_us) +
         estimate_quantize_us(kernel, shape, load, device);
}

}  // namespace anyfp4::core
