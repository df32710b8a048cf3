// How a consumer warp gets its sums out. It transposes them by itself, so it waits for no other
// warp but the one that may share a block of the intermediate with it.
#pragma once

#include "families/sm120_tiled/part.cuh"
#include "families/sm120_tiled/record_sink.cuh"
#include "families/sm120_tiled/row_sinks.cuh"

namespace anyfp4::core::sm120_tiled {

template <typename Config>
class Output {
  using Own = Part<Config>;
  static constexpr int kPatches = Own::kEights / 4;

 public:
  // `first_row` is the job's.
  __device__ Output(const jobs::Params& params, const jobs::JobGemm& gemm,
                    const jobs::Job<Config>& job, int first_row, const Own& part,
                    const typename Own::Sums& sums, Sheets<Config::kBlock> sheets)
      : params_(params),
        gemm_(gemm),
        job_(job),
        first_row_(first_row + part.first_strip * kStripRows),
        part_(part),
        sums_(sums),
        sheets_(sheets) {}

  __device__ __forceinline__ void finish() const {
    const GemmStep& step = gemm_.step;
    const bool ends_layer = step.stage == Stage::kLinear && params_.k_parts == 1;
    const Corner first = corner<false>(0);
    const uint32_t sheet = sheets_.own();
    if (step.activates) {
      activate();
    } else if (ends_layer && params_.ragged) {
      store_in_loop<false>(AsItIs{});
    } else if (params_.atomic_sum.enabled) {
      const uint64_t policy = params_.atomic_sum.cache_policy;
      store<false, true>(RowSink<Bf16, Rows::kAdded, 4>(step, job_, first, sheet, policy));
    } else if (ends_layer ? gemm_.dtype == Dtype::kBf16 : step.partials == Partials::kBf16) {
      store(RowSink<Bf16, Rows::kAligned, 4>(step, job_, first, sheet));
    } else if (ends_layer) {
      store(RowSink<Fp16, Rows::kAligned, 4>(step, job_, first, sheet));
    } else {
      store(Fp32Sink(step, job_, first));
    }
  }

 private:
  struct AsItIs {
    __device__ float operator()(float y, float /*unused*/) const { return y; }
  };

  template <bool kGated>
  using PatchOf = Patch<kGated ? kStrips : 2 * kStrips>;

  // What a thread's sums are multiplied by, and added to. It has rows g and g + 8 of each strip.
  struct Terms {
    float scales[kStrips][2];
    float bias[kStrips][2];
    float2 factors[4] = {{1, 1}, {1, 1}, {1, 1}, {1, 1}};  // of its tokens in a patch
  };

  __device__ __forceinline__ void activate() const {
    const GemmStep& step = gemm_.step;
    const Activation activation = step.activation;
    const bool is_usual = step.stage == Stage::kExpertsUp && step.out_scale == nullptr &&
                          !step.weights_on_input && step.outputs % kChunkColumns == 0 &&
                          activation.kind != ActivationKind::kSitu;
    // ReLU^2 alone has no gate, and no constants.
    if (is_usual) {
      activation.visit([&]<typename Function>(Function function) {
        with_dtype([&]<typename Out>() {
          constexpr bool kGated = !std::is_empty_v<Function>;
          auto sink = record_sink<Out, kGated>(corner<kGated>(0));
          store<kGated>(sink, function);
          sink.end();
        });
      });
    } else {
      activation.visit([&]<typename Function>(Function function) {
        store_in_loop<!std::is_empty_v<Function>>(function);
      });
    }
  }

  // With two warps to a scheduler, every branch and every wait for a load would show. So this is
  // straight-line code, and its loads are issued a patch early. In MX a token's factor is one,
  // unless it has the router's weight.
  template <bool kGated = false, bool kHasFactors = Config::kDesign.scales_rows(), typename Sink,
            typename Function = AsItIs>
  __device__ __forceinline__ void store(Sink&& sink, Function function = {}) const {
    Terms terms;
    load_rows(terms);
    if (kHasFactors) load_factors(terms, 0);
#pragma unroll
    for (int index = 0; index < kPatches; ++index) {
      if (index > 0 && index * kPatchTokens >= part_.tokens) break;
      const auto patch = patch_at<kGated>(index, terms, function);
      if (kHasFactors && index + 1 < kPatches) load_factors(terms, index + 1);
      sink.store(patch, index * kPatchTokens);
    }
  }

  // Rare cases, and linear layers, whose K is long, get the least code.
  template <bool kGated, typename Function>
  __device__ __forceinline__ void store_in_loop(Function function) const {
    const GemmStep& step = gemm_.step;
    const bool to_records = !std::is_same_v<Function, AsItIs> && step.stage == Stage::kExpertsUp;
#pragma unroll 1
    for (int index = 0; index * kPatchTokens < part_.tokens; ++index) {
      PatchOf<kGated> patch;
      with_constant<0, kPatches - 1, 1>(index, [&]<int kIndex>() {
        Terms terms;
        load_rows(terms);
        load_factors(terms, kIndex);
        patch = patch_at<kGated>(kIndex, terms, function);
      });
      const Corner own = corner<kGated>(index);
      if (to_records) scale_and_cut(patch, own.column);
      with_dtype([&]<typename Out>() {
        if (to_records) {
          auto sink =
              record_sink<Out, kGated>({own.token, min(own.tokens, kPatchTokens), own.column});
          sink.store(patch, 0);
          sink.end();
        } else {
          RowSink<Out, Rows::kAny, PatchOf<kGated>::kPieces>(step, job_, own, sheets_.own())
              .store(patch, 0);
        }
      });
    }
  }

  template <typename Visitor>
  __device__ __forceinline__ void with_dtype(Visitor visit) const {
    if (gemm_.dtype == Dtype::kBf16) {
      visit.template operator()<Bf16>();
    } else {
      visit.template operator()<Fp16>();
    }
  }

  template <bool kGated>
  __device__ Corner corner(int patch) const {
    return {part_.first_token + patch * kPatchTokens, part_.tokens - patch * kPatchTokens,
            kGated ? first_row_ >> 1 : first_row_};
  }

  template <typename Out, bool kGated>
  __device__ __forceinline__ auto record_sink(Corner corner) const {
    return RecordSink<Out, Own::kKernel.input, PatchOf<kGated>::kPieces>(
        gemm_.step, job_, corner, sheets_, params_.intermediate);
  }

  __device__ __forceinline__ void load_rows(Terms& terms) const {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int row = part_.first_strip * kStripRows + threadIdx.x / 4 + 8 * i;
      terms.scales[i / 2][i % 2] = job_.row_scales[row];
      terms.bias[i / 2][i % 2] = job_.bias[row];
    }
  }

  __device__ __forceinline__ void load_factors(Terms& terms, int patch) const {
    const float* const first =
        job_.factors + part_.first_token + patch * kPatchTokens + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) terms.factors[i] = *reinterpret_cast<const float2*>(first + 8 * i);
  }

  // With a gate, the thread's two rows of a strip are one feature's.
  template <bool kGated, typename Function>
  __device__ __forceinline__ auto patch_at(int index, const Terms& terms, Function function) const {
    PatchOf<kGated> patch;
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int strip = i / 2;
        const int token = i % 2;
        const float factor = token == 0 ? terms.factors[eight].x : terms.factors[eight].y;
        const auto y = [&](int half) {
          return fmaf(sums_[4 * index + eight][strip][2 * half + token] * factor,
                      terms.scales[strip][half], terms.bias[strip][half]);
        };
        auto& pieces = patch.values[eight];
        if constexpr (kGated) {
          pieces[strip][token] = function(y(0), y(1));
        } else {
          pieces[2 * strip][token] = function(y(0), y(0));
          pieces[2 * strip + 1][token] = function(y(1), y(1));
        }
      }
    }
    return patch;
  }

  // Columns past the end have junk, which mustn't reach the scale of their block.
  template <int kPieces>
  __device__ __forceinline__ void scale_and_cut(Patch<kPieces>& patch, int first_column) const {
    const GemmStep& step = gemm_.step;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int column = first_column + 8 * piece + threadIdx.x / 4;
      const float scale = step.out_scale != nullptr && column < step.outputs
                              ? step.out_scale[int64_t{job_.expert} * step.outputs + column]
                              : 1;
#pragma unroll
      for (auto& eight : patch.values) {
        for (float& value : eight[piece]) value = column < step.outputs ? value * scale : 0;
      }
    }
  }

  const jobs::Params& params_;
  const jobs::JobGemm& gemm_;
  const jobs::Job<Config>& job_;
  const int first_row_;
  const Own part_;
  const typename Own::Sums& sums_;
  const Sheets<Config::kBlock> sheets_;
};

}  // namespace anyfp4::core::sm120_tiled
