// How a consumer warpgroup gets a job's sums out, a slice of tokens at a time.
//
// Few warps are left to hide an epilogue's latencies, so each slice is straight-line code, and its
// loads are issued a slice early.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/elements.cuh"
#include "families/hopper_experts/shared.cuh"

namespace anyfp4::core::hopper_experts {

template <typename In, int kBlock, int kIndex>
class Output {
  using Memory = Shared<kBlock, kIndex>;
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr int kSlice = Memory::kSliceTokens;
  using Sums = float[kKernel.tokens / 8][4];
  using Slice = float[kSlice / 8][4];

 public:
  __device__ Output(Memory& shared, int warp)
      : warp_(warp), buffers_(ptx::shared_address(shared.rest.outputs[warp / 4])) {}

  __device__ __forceinline__ void finish(const ExpertsGemm& gemm, const Job<kIndex>& job,
                                         int tokens, const Sums& sums) {
    const GemmStep& step = gemm.step;
    if (step.stage == Stage::kExpertsUp) {
      finish_up(gemm, job, tokens, sums);
    } else if (!std::is_same_v<In, Fp16> && step.partials == Partials::kBf16) {
      store_16_bits<false>(step, job, tokens, sums, true, [](float(&)[4]) {});
    } else {
      store_fp32(step, job, tokens, sums);
    }
  }

 private:
  template <typename Visitor>
  __device__ __forceinline__ void for_each_slice(const Job<kIndex>& job, int tokens,
                                                 const Sums& sums, Visitor visit) const {
    const int row = warp_ * kStripRows + threadIdx.x / 4;
    const float scales[2] = {job.row_scales[row], job.row_scales[row + 8]};
    const float bias[2] = {job.bias[row], job.bias[row + 8]};
    float2 factors[kSlice / 8];
    const auto load_factors = [&](int first) {
#pragma unroll
      for (int i = 0; i < kSlice / 8; ++i) {
        factors[i] = reinterpret_cast<const float2*>(job.factors + first + 8 * i)[threadIdx.x % 4];
      }
    };
    load_factors(0);
#pragma unroll
    for (int first = 0; first < kKernel.tokens; first += kSlice) {
      if (first > 0 && first >= tokens) break;
      Slice y;
#pragma unroll
      for (int i = 0; i < kSlice / 8; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float factor = j % 2 == 0 ? factors[i].x : factors[i].y;
          y[i][j] = fmaf(sums[first / 8 + i][j] * factor, scales[j / 2], bias[j / 2]);
        }
      }
      if (first + kSlice < kKernel.tokens) load_factors(first + kSlice);
      visit(first, y);
    }
  }

  // Straight from the registers: rows g and g + 8 side by side fill whole sectors.
  __device__ __forceinline__ void store_fp32(const GemmStep& step, const Job<kIndex>& job,
                                             int tokens, const Sums& sums) const {
    const int column = job.first_row + warp_ * kStripRows + threadIdx.x / 4 * 2;
    const int own = threadIdx.x % 4 * 2;
    const auto stride = static_cast<uint32_t>(step.outputs);
    float* out =
        ptx::opaque(static_cast<float*>(step.out) + int64_t{job.first + own} * stride + column);
    const int room = column < step.outputs ? tokens - own : 0;
    for_each_slice(job, tokens, sums, [&](int first, const Slice& y) {
#pragma unroll
      for (int i = 0; i < kSlice / 4; ++i) {
        const int token = first + i / 2 * 8 + i % 2;
        ptx::store_global(ptx::offset_by(out, stride, 4 * token), y[i / 2][i % 2],
                          y[i / 2][2 + i % 2], token < room);
      }
    });
  }

  // A warp has only 16 or 32 bytes of a token's row, so the warpgroup transposes in shared memory.
  // With two buffers in turn, one barrier to a slice is enough. A gated layer uses half of each.
  template <bool kGated, typename Finish>
  __device__ __forceinline__ void store_16_bits(const GemmStep& step, const Job<kIndex>& job,
                                                int tokens, const Sums& sums, bool bf16,
                                                Finish finish_quad) {
    const uint32_t lane = threadIdx.x;
    const uint32_t half = lane / 8 % 2;
    const uint32_t piece = kGated ? warp_ % 4 + 4 * half : warp_ % 4 * 2 + half;
    const uint32_t write_at = buffers_ + (lane / 16 * 8 + lane % 8) * 128 + (piece ^ lane % 8) * 16;
    // A thread copies 16 bytes of every 16th token.
    const int own = warp_ % 4 * 4 + lane / 8;
    const uint32_t read_at = buffers_ + own * 128 + (lane ^ own) % 8 * 16;
    const int first_row = job.first_row + warp_ / 4 * kWarpgroupRows;
    const int column = (kGated ? first_row / 2 : first_row) + lane % 8 * 8;
    const int room = column < step.outputs && (!kGated || lane % 8 < 4) ? tokens - own : 0;
    const auto stride = static_cast<uint32_t>(step.outputs);
    auto* out =
        ptx::opaque(static_cast<uint16_t*>(step.out) + int64_t{job.first + own} * stride + column);

    uint4 pieces[kSlice / 16];
    const auto store_pieces = [&](int first) {
#pragma unroll
      for (int i = 0; i < kSlice / 16; ++i) {
        const int token = first + 16 * i;
        ptx::store_global(ptx::offset_by(out, stride, 2 * token), pieces[i], token < room);
      }
    };
    for_each_slice(job, tokens, sums, [&](int first, Slice& y) {
      turn_ ^= kSlice * 128;
#pragma unroll
      for (int i = 0; i < kSlice / 16; ++i) {
        finish_quad(y[2 * i]);
        finish_quad(y[2 * i + 1]);
        uint32_t pairs[4];
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          const float* pair = &y[2 * i + m / 2][kGated ? 0 : m % 2 * 2];
          pairs[m] = bf16 ? ptx::round_pair<Bf16>(pair[0], pair[1])
                          : ptx::round_pair<Fp16>(pair[0], pair[1]);
        }
        ptx::store_transposed(write_at + turn_ + 16 * i * 128, pairs);
      }
      if (first > 0) store_pieces(first - kSlice);
      ptx::sync_warpgroup(warp_ / 4);
#pragma unroll
      for (int i = 0; i < kSlice / 16; ++i) {
        pieces[i] = ptx::load_shared<uint4>(read_at + turn_ + 16 * i * 128);
      }
    });
    store_pieces((tokens - 1U) / kSlice * kSlice);
  }

  __device__ __forceinline__ void finish_up(const ExpertsGemm& gemm, const Job<kIndex>& job,
                                            int tokens, const Sums& sums) {
    const GemmStep& step = gemm.step;
    const bool gated = step.gated();
    float out_scales[2] = {1, 1};
    if (const int strip = job.first_row + warp_ * kStripRows;
        step.out_scale != nullptr && strip < step.rows()) {
      const float* scales = step.out_scale + int64_t{job.expert} * step.outputs +
                            (gated ? strip / 2 : strip) + threadIdx.x / 4;
      out_scales[0] = scales[0];
      if (!gated) out_scales[1] = scales[8];
    }
    // FP8 kernels have no other use for the dtype, so one serves both.
    const bool bf16 = kKernel.is_fp8() ? gemm.dtype == Dtype::kBf16 : kIsBf16<In>;
    const Activation activation = step.activation;
    activation.visit([&]<typename Function>(Function activate) {
      // ReLU^2 alone has no gate, and no constants.
      constexpr bool kGated = !std::is_empty_v<Function>;
      store_16_bits<kGated>(step, job, tokens, sums, bf16, [&](float(&quad)[4]) {
#pragma unroll
        for (int j = 0; j < (kGated ? 2 : 4); ++j) {
          quad[j] = activate(quad[j], quad[kGated ? j + 2 : j]) * out_scales[j / 2];
        }
      });
    });
  }

  const int warp_;
  const uint32_t buffers_;
  uint32_t turn_ = 0;
};

}  // namespace anyfp4::core::hopper_experts
