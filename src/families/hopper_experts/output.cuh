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
  static constexpr int kEights = kKernel.tokens / 8;
  using Sums = float[kEights][4];

 public:
  __device__ Output(Memory& shared, int warp)
      : warp_(warp), buffers_(ptx::shared_address(shared.rest.outputs[warp / 4])) {}

  __device__ __forceinline__ void finish(const ExpertsGemm& gemm, const Job<kIndex>& job,
                                         int tokens, const Sums& sums) {
    const GemmStep& step = gemm.step;
    if (step.stage == Stage::kExpertsUp) {
      // FP8 kernels have no other use for the dtype, so one serves both.
      if (kKernel.is_fp8() ? gemm.dtype == Dtype::kBf16 : kIsBf16<In>) {
        finish_up<Bf16>(step, job, tokens, sums);
      } else {
        finish_up<Fp16>(step, job, tokens, sums);
      }
    } else if (!std::is_same_v<In, Fp16> && step.partials == Partials::kBf16) {
      store_16_bits<Bf16, false>(step, job, tokens, sums,
                                 [](float y, float /*unused*/, int /*half*/) { return y; });
    } else {
      store_fp32(step, job, tokens, sums);
    }
  }

 private:
  // A thread's rows g and g + 8.
  class Rows {
   public:
    __device__ Rows(const Job<kIndex>& job, int warp) : job_(job) {
      const int row = warp * kStripRows + threadIdx.x / 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales_[half] = job.row_scales[row + 8 * half];
        bias_[half] = job.bias[row + 8 * half];
      }
    }

    // Of the thread's two tokens among eight.
    __device__ float2 factors(int eight) const {
      return reinterpret_cast<const float2*>(job_.factors + 8 * eight)[threadIdx.x % 4];
    }

    __device__ Quad operator()(const float (&sums)[4], float2 factors) const {
      Quad y;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        y[i] = fmaf(sums[i] * (i % 2 == 0 ? factors.x : factors.y), scales_[i / 2], bias_[i / 2]);
      }
      return y;
    }

   private:
    const Job<kIndex>& job_;
    float scales_[2];
    float bias_[2];
  };

  // Straight from the registers: rows g and g + 8 side by side fill whole sectors.
  __device__ __forceinline__ void store_fp32(const GemmStep& step, const Job<kIndex>& job,
                                             int tokens, const Sums& sums) const {
    const int column = job.first_row + warp_ * kStripRows + threadIdx.x / 4 * 2;
    const int own = threadIdx.x % 4 * 2;
    const auto stride = static_cast<uint32_t>(step.outputs);
    float* out =
        ptx::opaque(static_cast<float*>(step.out) + int64_t{job.first + own} * stride + column);
    const int room = column < step.outputs ? tokens - own : 0;
    const Rows rows(job, warp_);
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      if (eight % 4 == 0 && 8 * eight >= tokens) break;
      const Quad y = rows(sums[eight], rows.factors(eight));
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int token = 8 * eight + j;
        ptx::store_global(ptx::offset_by(out, stride, 4 * token), y[j], y[2 + j], token < room);
      }
    }
  }

  // A warp has only 16 or 32 bytes of a token's row, so the warpgroup transposes in shared memory.
  // With two buffers in turn, one barrier to a slice is enough.
  //
  // A *sheet* is what one stmatrix of each warp fills: 16 lines of 128 bytes. A line has one token
  // or, after a gate, two that are 16 apart. `finish` takes a value of one of the thread's rows,
  // the one of its other row, and which of the two is first.
  template <typename Out, bool kGated, typename Finish>
  __device__ __forceinline__ void store_16_bits(const GemmStep& step, const Job<kIndex>& job,
                                                int tokens, const Sums& sums, Finish finish) {
    constexpr int kSheets = Memory::kSliceLines / 16;
    constexpr int kSheetTokens = kGated ? 32 : 16;
    constexpr int kSlice = kSheets * kSheetTokens;
    const uint32_t lane = threadIdx.x;
    const uint32_t half = lane / 8 % 2;
    const uint32_t piece = kGated ? warp_ % 4 + 4 * half : warp_ % 4 * 2 + half;
    const uint32_t write_at = buffers_ + (lane / 16 * 8 + lane % 8) * 128 + (piece ^ lane % 8) * 16;
    // A thread copies 16 bytes of each sheet.
    const int line = warp_ % 4 * 4 + lane / 8;
    const uint32_t read_at = buffers_ + line * 128 + (lane ^ line) % 8 * 16;
    const int own = kGated ? line + lane / 4 % 2 * 16 : line;
    const int first_row = job.first_row + warp_ / 4 * kWarpgroupRows;
    const int column = kGated ? first_row / 2 + lane % 4 * 8 : first_row + lane % 8 * 8;
    const int room = column < step.outputs ? tokens - own : 0;
    const auto stride = static_cast<uint32_t>(step.outputs);
    auto* out =
        ptx::opaque(static_cast<Out*>(step.out) + int64_t{job.first + own} * stride + column);

    const Rows rows(job, warp_);
    constexpr int kAhead = 4;
    float2 factors[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) factors[i] = rows.factors(i);
    const auto write_sheet = [&](int first, uint32_t to) {
      uint32_t pairs[4] = {};
#pragma unroll
      for (int i = 0; i < kSheetTokens / 8; ++i) {
        const int eight = first / 8 + i;
        if (eight >= kEights) break;
        const Quad y = rows(sums[eight], factors[eight % kAhead]);
        if (eight + kAhead < kEights) factors[eight % kAhead] = rows.factors(eight + kAhead);
        const auto pair = [&](int h) {
          return ptx::round_pair<Out>(finish(y[2 * h], y[2 - 2 * h], h),
                                      finish(y[2 * h + 1], y[3 - 2 * h], h));
        };
        pairs[kGated ? i % 2 * 2 + i / 2 : 2 * i] = pair(0);
        if constexpr (!kGated) pairs[2 * i + 1] = pair(1);
      }
      ptx::store_transposed(to, pairs);
    };

    uint4 pieces[kSheets];
    const auto store_pieces = [&](int first) {
#pragma unroll
      for (int i = 0; i < kSheets; ++i) {
        const int token = first + i * kSheetTokens;
        ptx::store_global(ptx::offset_by(out, stride, 2 * token), pieces[i], token < room);
      }
    };
#pragma unroll
    for (int first = 0; first < kKernel.tokens; first += kSlice) {
      if (first > 0 && first >= tokens) break;
      turn_ ^= Memory::kSliceLines * 128;
#pragma unroll
      for (int i = 0; i < kSheets; ++i) {
        if (i > 0 && kGated && first + i * kSheetTokens >= tokens) break;
        write_sheet(first + i * kSheetTokens, write_at + turn_ + 16 * i * 128);
        if (first > 0 && i == (kGated ? 0 : kSheets - 1)) store_pieces(first - kSlice);
      }
      ptx::sync_warpgroup(warp_ / 4);
#pragma unroll
      for (int i = 0; i < kSheets; ++i) {
        pieces[i] = ptx::load_shared<uint4>(read_at + turn_ + 16 * i * 128);
      }
    }
    store_pieces((tokens - 1U) / kSlice * kSlice);
  }

  template <typename Out>
  __device__ __forceinline__ void finish_up(const GemmStep& step, const Job<kIndex>& job,
                                            int tokens, const Sums& sums) {
    const bool gated = step.gated();
    float out_scales[2] = {1, 1};
    if (const int strip = job.first_row + warp_ * kStripRows;
        step.out_scale != nullptr && strip < step.rows()) {
      const float* scales = step.out_scale + int64_t{job.expert} * step.outputs +
                            (gated ? strip / 2 : strip) + threadIdx.x / 4;
      out_scales[0] = scales[0];
      if (!gated) out_scales[1] = scales[8];
    }
    const Activation activation = step.activation;
    activation.visit([&]<typename Function>(Function activate) {
      // ReLU^2 alone has no gate, and no constants.
      constexpr bool kGated = !std::is_empty_v<Function>;
      store_16_bits<Out, kGated>(step, job, tokens, sums, [&](float own, float other, int half) {
        return activate(own, kGated ? other : own) * out_scales[half];
      });
    });
  }

  const int warp_;
  const uint32_t buffers_;
  uint32_t turn_ = 0;
};

}  // namespace anyfp4::core::hopper_experts
