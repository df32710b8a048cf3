// The passes over whole rows that stand before and after the GEMMs.

#include "cuda/images.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/stages/elements.cuh"

namespace anyfp4::core {
namespace {

template <typename T>
__global__ void scale_input(const __grid_constant__ InputStep step) {
  ptx::follow_previous_kernel();
  const T* x = static_cast<const T*>(step.x) + blockIdx.x * step.x_stride;
  T* out = static_cast<T*>(step.out) + int64_t{blockIdx.x} * step.columns;
  for (int column = 4 * threadIdx.x; column < step.columns; column += 4 * kInputThreads) {
    Quad y = load_quad(step.scale + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) y[i] *= static_cast<float>(x[column + i]);
    store_quad(out + column, y);
  }
}

// A lane looks up one slot of each batch for its warp. Routing is older than the down GEMM, so the
// first look-up overlaps it.
template <typename T>
__global__ void sum_slots(const __grid_constant__ SumStep step) {
  constexpr int kBatch = 16;  // loads in flight
  const Routing& routing = step.routing;
  const int first_slot = blockIdx.x * routing.top_k;
  const int column = (blockIdx.y + blockIdx.z * gridDim.y) * kSumColumns + 4 * threadIdx.x;
  Quad total{};
  for (int first = 0; first < routing.top_k; first += kBatch) {
    const int choice = first + threadIdx.x % kBatch;
    const bool filled = choice < routing.top_k && routing.expert_of(first_slot + choice) >= 0;
    const float weight = !filled         ? 0
                         : step.weighted ? router_weight(routing, first_slot + choice)
                                         : 1;
    const uint32_t filled_mask = __ballot_sync(~0U, filled);
    ptx::follow_previous_kernel();

    Quad partials[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int64_t index = int64_t{first_slot + first + j} * step.columns + column;
      const bool wanted = (filled_mask >> j & 1) != 0 && column < step.columns;
      partials[j] = wanted ? load_quad(step.partials + index) : Quad{};
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const float weight_j = __shfl_sync(~0U, weight, j);
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] = fmaf(weight_j, partials[j][i], total[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) total[i] *= step.scale;
  T* out = static_cast<T*>(step.out) + blockIdx.x * step.out_stride + column;
  if (takes_quads(out, step.out_stride, step.columns - column)) {
    store_quad(out, total);
  } else {
    store_singly(out, total, step.columns - column);
  }
}

}  // namespace

const void* input_entry(Dtype dtype) {
  return reinterpret_cast<const void*>(dtype == Dtype::kBf16 ? scale_input<Bf16>
                                                             : scale_input<Fp16>);
}

const void* sum_entry(Dtype dtype) {
  return reinterpret_cast<const void*>(dtype == Dtype::kBf16 ? sum_slots<Bf16> : sum_slots<Fp16>);
}

}  // namespace anyfp4::core
