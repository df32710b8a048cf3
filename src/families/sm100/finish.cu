// What a grouped GEMM's own epilogue leaves undone: an activation, or storing a linear layer's
// output that is FP16 or that TMA can't reach.

#include "cuda/ptx/grid.cuh"
#include "cuda/stages/elements.cuh"
#include "families/sm100/steps.h"

namespace anyfp4::core::sm100 {

__device__ inline Quad load_sums(const Bf16* aligned) {
  const uint2 pairs = *reinterpret_cast<const uint2*>(aligned);
  const float2 low = __bfloat1622float2(ptx::as_pair<Bf16>(pairs.x));
  const float2 high = __bfloat1622float2(ptx::as_pair<Bf16>(pairs.y));
  return {low.x, low.y, high.x, high.y};
}

template <typename T>
__global__ void finish(const __grid_constant__ GroupedStep step) {
  ptx::follow_previous_kernel();
  const GemmStep& gemm = step.gemm;
  const int row = blockIdx.x;
  const Bf16* sums = static_cast<const Bf16*>(step.sums) + row * step.sums_stride;
  T* out = static_cast<T*>(gemm.out) + row * gemm.out_stride;
  const auto store = [&](int column, const Quad& y) {
    const int room = gemm.outputs - column;
    store_some(out + column, y, takes_quads(out + column, 0, room), room);
  };
  if (!gemm.activates) {
    for (int column = 4 * threadIdx.x; column < gemm.outputs; column += 4 * kFinishThreads) {
      store(column, load_sums(sums + column));
    }
    return;
  }

  if (gemm.stage != Stage::kLinear && row >= read_routing(&gemm.schedule.tally->rows)) return;
  const float* scales = gemm.out_scale;
  if (scales != nullptr) scales += int64_t{gemm.routing.expert_of(gemm.slot(row))} * gemm.outputs;
  const bool gated = gemm.gated();
  gemm.activation.visit([&](auto activate) {
    for (int column = 4 * threadIdx.x; column < gemm.outputs; column += 4 * kFinishThreads) {
      const auto row_of = [&](bool up) {
        return gemm.weights.stored_row<BlackwellLayout>(gated_row(column, up));
      };
      const Quad gate = load_sums(sums + (gated ? row_of(false) : column));
      Quad y = gated ? load_sums(sums + row_of(true)) : gate;
      const Quad scale = scales != nullptr ? load_quad(scales + column) : Quad{1, 1, 1, 1};
#pragma unroll
      for (int i = 0; i < 4; ++i) y[i] = activate(gate[i], y[i]) * scale[i];
      store(column, y);
    }
  });
}

const void* finish_entry(Dtype dtype) {
  return reinterpret_cast<const void*>(dtype == Dtype::kBf16 ? finish<Bf16> : finish<Fp16>);
}

}  // namespace anyfp4::core::sm100
