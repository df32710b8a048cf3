// How a consumer warpgroup gets a job's sums out, a slice of tokens at a time. The warpgroups take
// a block's slabs in turn, with a strip to each warp.
//
// Few warps are left to hide an epilogue's latencies, so each slice is straight-line code, and its
// loads are issued a slice early.
#pragma once

#include "cuda/jobs/sinks.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/elements.cuh"

namespace anyfp4::core::jobs {

template <typename In, typename Config>
class Output {
  using Memory = Shared<Config>;
  static constexpr Design kDesign = Config::kDesign;
  static constexpr Kernel kKernel = kDesign.kernel;
  static constexpr int kEights = kKernel.tokens / 8;
  static constexpr bool k16Bit = !kKernel.quantizes();

 public:
  using Sums = float[kEights][4];  // of a strip, as mma.sync has them

  __device__ Output(const Params& params, const Memory& shared, int warp)
      : params_(params),
        warp_(warp),
        buffers_(ptx::shared_address(shared.rest.outputs[warp / 4 * 2 * kDesign.slice_lines])) {}

  __device__ bool has_slab(const Job<Config>& job) const { return warp_ / 4 < uniform(job.slabs); }

  // `take_second()` puts a second strip's sums in the first one's registers, which spares a copy of
  // all the code.
  template <typename TakeSecond>
  __device__ __forceinline__ void finish(const Job<Config>& job, int tokens, Sums& sums,
                                         TakeSecond take_second) {
    static_assert(kKernel.strips <= 2);
    const JobGemm& gemm = job.gemm(params_);
    strip_ = warp_;
    if constexpr (kKernel.strips == 1) {
      finish_slab(gemm, job, tokens, sums);
    } else {
      const int strips = 4 * uniform(job.slabs);
#pragma unroll 1
      for (;; take_second()) {
        finish_slab(gemm, job, tokens, sums);
        if ((strip_ += kKernel.row_warps) >= strips) break;
      }
    }
  }

 private:
  __device__ __forceinline__ void finish_slab(const JobGemm& gemm, const Job<Config>& job,
                                              int tokens, Sums& sums) {
    const GemmStep& step = gemm.step;
    // A kernel that quantizes has no other use for the dtype, so one serves both.
    const auto is_bf16 = [&] {
      return kKernel.quantizes() ? gemm.dtype == Dtype::kBf16 : kIsBf16<In>;
    };
    const bool ends_layer =
        kDesign.serves_linear && step.stage == Stage::kLinear && params_.k_parts == 1;
    const auto as_it_is = [](float y, float /*unused*/, int /*half*/) { return y; };
    const Slab<Config> slab{job, tokens, job.first_row + strip_ / 4 * kSlabRows, warp_ % 4,
                            buffers_};
    if (ends_layer && params_.ragged) {
      store_singly(gemm, job, tokens, sums);
    } else if (ends_layer ? step.activates : step.stage == Stage::kExpertsUp) {
      if (is_bf16()) {
        activate<Bf16>(step, slab, sums);
      } else {
        activate<Fp16>(step, slab, sums);
      }
    } else if (!std::is_same_v<In, Fp16> && params_.atomic_sum.enabled) {
      transpose<false>(
          RowSink<Bf16, Config, false, true>(step, slab, params_.atomic_sum.cache_policy), job,
          tokens, sums, as_it_is);
    } else if (ends_layer ? is_bf16()
                          : !std::is_same_v<In, Fp16> && step.partials == Partials::kBf16) {
      transpose<k16Bit>(RowSink<Bf16, Config, false>(step, slab), job, tokens, sums, as_it_is);
    } else if (ends_layer) {
      transpose<k16Bit>(RowSink<Fp16, Config, false>(step, slab), job, tokens, sums, as_it_is);
    } else {
      store_fp32(step, job, tokens, sums);
    }
  }

  // A thread's rows g and g + 8. At 16 bits the tokens have one factor, unless the router's weights
  // are in it, and the rows' scales can take that in.
  template <bool kOneFactor>
  class Rows {
   public:
    __device__ Rows(const Job<Config>& job, int strip) : job_(job) {
      const int row = strip * kStripRows + threadIdx.x / 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales_[half] = job.row_scales[row + 8 * half] * (kOneFactor ? job.factors[0] : 1);
        bias_[half] = job.bias[row + 8 * half];
      }
    }

    // Of the thread's two tokens among eight.
    __device__ float2 factors(int eight) const {
      if constexpr (kOneFactor) return {1, 1};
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
    const Job<Config>& job_;
    float scales_[2];
    float bias_[2];
  };

  // Straight from the registers: rows g and g + 8 side by side fill whole sectors.
  __device__ __forceinline__ void store_fp32(const GemmStep& step, const Job<Config>& job,
                                             int tokens, const Sums& sums) const {
    const int column = job.first_row + strip_ * kStripRows + threadIdx.x / 4 * 2;
    const int own = threadIdx.x % 4 * 2;
    const uint32_t stride = stride_of<Config>(step);
    const int earlier_parts = kDesign.serves_linear ? job.k_part * step.outputs : 0;
    float* out = ptx::opaque(static_cast<float*>(step.out) + int64_t{job.first + own} * stride +
                             (earlier_parts + column));
    const int room = column < step.outputs ? tokens - own : 0;
    const Rows<k16Bit> rows(job, strip_);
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

  // For an output of any width and alignment. That is rare, so it gets the least code: the sums
  // move down, eight tokens at a time, to the registers that the loop reads.
  __device__ __forceinline__ void store_singly(const JobGemm& gemm, const Job<Config>& job,
                                               int tokens, Sums& sums) const {
    const GemmStep& step = gemm.step;
    const bool gated = step.gated();
    const int column = (job.first_row + strip_ * kStripRows) / (gated ? 2 : 1) + threadIdx.x / 4;
    const Rows<k16Bit> rows(job, strip_);
#pragma unroll 1
    for (int eight = 0; 8 * eight < tokens; ++eight) {
      Quad y = rows(sums[0], rows.factors(eight));
#pragma unroll
      for (int i = 4; i < 4 * kEights; ++i) sums[i / 4 - 1][i % 4] = sums[i / 4][i % 4];
      if (step.activates) {
        step.activation.visit([&](auto function) {
#pragma unroll
          for (int i = 0; i < 4; ++i) y[i] = function(y[i], gated ? y[i | 2] : y[i]);
        });
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * eight + threadIdx.x % 4 * 2 + i % 2;
        const int own = column + i / 2 * 8;
        if (token >= tokens || own >= step.outputs || (gated && i >= 2)) continue;
        static_cast<uint16_t*>(step.out)[(job.first + token) * step.out_stride + own] =
            gemm.dtype == Dtype::kBf16 ? ptx::round_pair<Bf16>(y[i], 0)
                                       : ptx::round_pair<Fp16>(y[i], 0);
      }
    }
  }

  // A warp has only 16 or 32 bytes of a token's row, so the warpgroup transposes in shared memory.
  // With two buffers in turn, one barrier to a slice is enough.
  //
  // One stmatrix of each warp fills a sheet of sinks.cuh. `finish` takes a value of one of the
  // thread's rows, the one of its other row, and which of the two is first.
  template <bool kOneFactor, typename Sink, typename Finish>
  __device__ __forceinline__ void transpose(Sink sink, const Job<Config>& job, int tokens,
                                            const Sums& sums, Finish finish) {
    using Out = typename Sink::Out;
    constexpr bool kGated = Sink::kGated;
    constexpr int kSheetTokens = Sink::kSheetTokens;
    const uint32_t lane = threadIdx.x;
    const uint32_t half = lane / 8 % 2;
    const uint32_t piece = kGated ? warp_ % 4 + 4 * half : warp_ % 4 * 2 + half;
    const uint32_t write_at = buffers_ + (lane / 16 * 8 + lane % 8) * 128 + (piece ^ lane % 8) * 16;

    const Rows<kOneFactor> rows(job, strip_);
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

#pragma unroll
    for (int first = 0; first < kKernel.tokens; first += Sink::kTokens) {
      if (first > 0 && first >= tokens) break;
      turn_ ^= kDesign.slice_lines * 128;
#pragma unroll
      for (int i = 0; i < Sink::kSheets; ++i) {
        if (i > 0 && kGated && first + i * kSheetTokens >= tokens) break;
        write_sheet(first + i * kSheetTokens, write_at + turn_ + i * Sink::kSheetBytes);
        if (first > 0 && i == (kGated ? 0 : Sink::kSheets - 1)) sink.pass_on(first - Sink::kTokens);
      }
      ptx::sync_warpgroup(warp_ / 4);
      sink.take(first, turn_);
    }
    sink.end((tokens - 1U) / Sink::kTokens * Sink::kTokens);
  }

  template <typename Out>
  __device__ __forceinline__ void activate(const GemmStep& step, const Slab<Config>& slab,
                                           const Sums& sums) {
    const Job<Config>& job = slab.job;
    const Activation activation = step.activation;
    const uint64_t policy = params_.intermediate.cache_policy;
    // The usual cases have code of their own, which leaves out the multiplications by one.
    if constexpr (!kDesign.in_records()) {
      const bool usual = step.out_scale == nullptr && !step.weights_on_input;
      if (usual && activation.is_plain()) {
        const auto plain = [&](float gate, float up, int) { return activation.plain(gate, up); };
        return transpose<k16Bit>(RowSink<Out, Config, true>(step, slab, policy), job, slab.tokens,
                                 sums, plain);
      }
      if (usual && !activation.gated()) {
        const auto relu2 = [](float up, float, int) { return Activation::relu2(up); };
        return transpose<k16Bit>(RowSink<Out, Config, false>(step, slab, policy), job, slab.tokens,
                                 sums, relu2);
      }
    }
    const bool gated = step.gated();
    float out_scales[2] = {1, 1};
    if (const int strip = job.first_row + strip_ * kStripRows;
        step.out_scale != nullptr && strip < step.rows()) {
      const float* scales = step.out_scale + int64_t{job.expert} * step.outputs +
                            (gated ? strip / 2 : strip) + threadIdx.x / 4;
      out_scales[0] = scales[0];
      if (!gated) out_scales[1] = scales[8];
    }
    activation.visit([&]<typename Function>(Function function) {
      // ReLU^2 alone has no gate, and no constants.
      constexpr bool kGated = !std::is_empty_v<Function>;
      const auto finish = [&](float own, float other, int half) {
        return function(own, kGated ? other : own) * out_scales[half];
      };
      if constexpr (kDesign.in_records()) {
        if (!kDesign.serves_linear || step.stage == Stage::kExpertsUp) {
          const RecordSink<Out, Config, kGated> sink(params_.intermediate, step, slab);
          return transpose<false>(sink, job, slab.tokens, sums, finish);
        }
      }
      transpose<false>(RowSink<Out, Config, kGated>(step, slab, policy), job, slab.tokens, sums,
                       finish);
    });
  }

  const Params& params_;
  const int warp_;
  const uint32_t buffers_;
  int strip_ = 0;  // of the job's, that is being finished
  uint32_t turn_ = 0;
};

}  // namespace anyfp4::core::jobs
