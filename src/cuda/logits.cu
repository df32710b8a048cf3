// A router's GEMM for a decode batch. It is so small that only latency counts: a block has one
// MMA's tile, its warps share out K, and their loads go straight to registers, all in flight
// together.

#include "cuda/entry_points.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"

namespace anyfp4::core {
namespace {

// K may be taken in any order as long as both operands agree, so a lane reads a *piece* of 8
// adjacent columns for two MMAs. A warp's turn is four such steps.
constexpr int kSteps = 4;
constexpr int kTurnPieces = 4 * kSteps;
constexpr int kRoundPieces = kLogitsWarps * kTurnPieces;

// Unless it is told that one block to an SM is enough, ptxas saves registers by making loads wait.
template <typename T>
__global__ void __launch_bounds__(32 * kLogitsWarps, 1)
    multiply_router(const __grid_constant__ LogitsStep step) {
  constexpr int kOutputs = kLogitsTokens * kLogitsExperts;
  __shared__ __align__(8) float parts[kLogitsWarps][kOutputs];
  const int tokens = static_cast<int>(step.tokens);
  const int first_expert = blockIdx.x * kLogitsExperts;
  const int first_token = (blockIdx.y + blockIdx.z * gridDim.y) * kLogitsTokens;
  const int first_piece = threadIdx.y * kTurnPieces + threadIdx.x % 4;
  const int pieces = step.inputs / 8;

  // Rows past the last repeat it, and nothing stores their sums.
  const auto row = [&](const void* matrix, int first, int rows, int64_t stride) {
    const int index = min(first + static_cast<int>(threadIdx.x / 4), rows - 1);
    return ptx::opaque(static_cast<const uint4*>(matrix) + index * (stride / 8) + first_piece);
  };
  const uint4* weight = row(step.weight, first_expert, step.experts, step.inputs);
  const uint4* low = row(step.x, first_token, tokens, step.x_stride);
  const uint4* high = row(step.x, first_token + 8, tokens, step.x_stride);

  // The previous kernel may be writing the weights too, so they only come as far as L2.
#pragma unroll 1
  for (int piece = threadIdx.x % 4 * 3; first_piece + piece < pieces; piece += kRoundPieces) {
    ptx::prefetch_line(weight + piece);
  }
  ptx::follow_previous_kernel();

  // The first warp's sums start from the bias.
  float sums[4] = {};
  if (const auto* bias = static_cast<const T*>(step.bias); bias != nullptr && threadIdx.y == 0) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = first_expert + 2 * (threadIdx.x % 4) + i;
      sums[i] = sums[2 + i] = __ldcg(bias + min(own, step.experts - 1));
    }
  }
#pragma unroll 1
  for (int left = pieces - first_piece; __any_sync(~0U, left > 0);
       left -= kRoundPieces, weight += kRoundPieces, low += kRoundPieces, high += kRoundPieces) {
    uint4 w[kSteps] = {}, a[kSteps] = {}, b[kSteps] = {};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (4 * i >= left) continue;
      w[i] = __ldcg(weight + 4 * i);
      a[i] = __ldcg(low + 4 * i);
      b[i] = __ldcg(high + 4 * i);
    }
    __syncwarp();  // Keeps the loads together.
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      ptx::mma<T>(sums, {a[i].x, b[i].x, a[i].y, b[i].y}, w[i].x, w[i].y);
      ptx::mma<T>(sums, {a[i].z, b[i].z, a[i].w, b[i].w}, w[i].z, w[i].w);
    }
  }
  auto* own = reinterpret_cast<float2*>(parts[threadIdx.y]) + threadIdx.x;
  own[0] = {sums[0], sums[1]};
  own[32] = {sums[2], sums[3]};
  __syncthreads();

  const int thread = threadIdx.x + 32 * threadIdx.y;
  const int token = first_token + thread / kLogitsExperts;
  const int expert = first_expert + thread % kLogitsExperts;
  if (thread >= kOutputs || token >= tokens || expert >= step.experts) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kLogitsWarps; ++warp) total += parts[warp][thread];
  const int64_t index = int64_t{token} * step.experts + expert;
  if (step.logits_dtype == Dtype::kFp32) {
    static_cast<float*>(step.logits)[index] = total;
  } else {
    static_cast<T*>(step.logits)[index] = static_cast<T>(total);
  }
}

}  // namespace

const void* logits_entry(Dtype dtype) {
  return reinterpret_cast<const void*>(dtype == Dtype::kBf16 ? multiply_router<Bf16>
                                                             : multiply_router<Fp16>);
}

}  // namespace anyfp4::core
