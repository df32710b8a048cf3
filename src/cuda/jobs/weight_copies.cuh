// How one thread has TMA bring a stage of a job's weights.
#pragma once

#include "cuda/jobs/shared.cuh"

namespace anyfp4::core::jobs {

template <typename Config, Layout kLayout = Config::kDesign.layout>
class WeightCopies {
  static constexpr int kStripBytes = Shared<Config>::kStripBytes;

 public:
  // For a whole warp.
  __device__ WeightCopies(const Job<Config>& job, const JobGemm& gemm)
      : slabs_(uniform(job.slabs)),
        first_strip_(uniform(job.first_strip)),
        map_(&gemm.weights[slabs_ > gemm.bands ? 1 : 0]) {}

  __device__ void copy(uint32_t to, int stage, uint32_t barrier, uint64_t policy) const {
    ptx::arrive_expecting(barrier, 4 * slabs_ * kStripBytes);
    ptx::copy_box(to, map_, stage * (kStripBytes / 8), first_strip_, barrier, policy);
  }

 private:
  const int slabs_;
  const int first_strip_;
  const CUtensorMap* map_;
};

// A stage of the Blackwell layout is one or two bands of 128 rows: their codes, swizzled, and then
// their groups of scales. Where all up rows come before all gate rows, it has a band of each.
template <typename Config>
struct Bands {
  static constexpr int kRows = BlackwellLayout::kRowMultiple;
  static constexpr int kRowBytes = Config::kDesign.step_columns() / 2;
  static constexpr int kCodeBytes = kRows * kRowBytes;
  static constexpr int kBytes = kRows / kStripRows * Shared<Config>::kStripBytes;

  __device__ static bool in_halves(const Packed& weights) { return weights.gate_run > kShortRun; }

  // Where in the stage one of the job's rows is, counting through both bands.
  __device__ static int place_of(const Packed& weights, int row) {
    return in_halves(weights) ? up_then_gate_row(row, kRows)
                              : weights.stored_row<BlackwellLayout>(row);
  }
};

template <typename Config>
class WeightCopies<Config, Layout::kBlackwell> {
  using Band = Bands<Config>;

 public:
  __device__ WeightCopies(const Job<Config>& job, const JobGemm& gemm)
      : gemm_(gemm),
        bands_(uniform(job.slabs) / 2),
        expert_(uniform(job.expert)),
        first_row_(uniform(job.first_row) / (Band::in_halves(gemm.step.weights) ? 2 : 1)),
        band_step_(Band::in_halves(gemm.step.weights) ? gemm.step.weights.gate_run : Band::kRows) {}

  __device__ void copy(uint32_t to, int stage, uint32_t barrier, uint64_t policy) const {
    ptx::arrive_expecting(barrier, bands_ * Band::kBytes);
#pragma unroll 1
    for (int band = 0; band < bands_; ++band, to += Band::kBytes) {
      const int row = first_row_ + band * band_step_;
      ptx::copy_box(to, &gemm_.weights[0], stage * (Band::kRowBytes / 2), row, expert_, barrier,
                    policy);
      ptx::copy_box(to + Band::kCodeBytes, &gemm_.weights[1],
                    stage * ((Band::kBytes - Band::kCodeBytes) / 8), row / Band::kRows, expert_,
                    barrier, policy);
    }
  }

 private:
  const JobGemm& gemm_;
  const int bands_;
  const int expert_;
  const int first_row_;
  const int band_step_;
};

}  // namespace anyfp4::core::jobs
