// Routing from logits, with one warp to a token.

#include "cuda/entry_points.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "layer/route_token.h"

namespace anyfp4::core {
namespace {

struct Warp {
  static constexpr int kCount = 32;
  int index;

  __device__ void sync() const { __syncwarp(); }

  __device__ uint64_t largest(uint64_t own) const {
    const uint32_t high = __reduce_max_sync(~0U, static_cast<uint32_t>(own >> 32));
    return uint64_t{high} << 32 |
           __reduce_max_sync(~0U, own >> 32 == high ? static_cast<uint32_t>(own) : 0);
  }

  __device__ float largest(float own) const {
    for (int bit = 1; bit < kCount; bit *= 2) own = fmaxf(own, __shfl_xor_sync(~0U, own, bit));
    return own;
  }

  __device__ float sum(float own) const {
    for (int bit = 1; bit < kCount; bit *= 2) own += __shfl_xor_sync(~0U, own, bit);
    return own;
  }
};

template <typename T>
__global__ void __launch_bounds__(32 * kRouteTokens)
    route_tokens(const __grid_constant__ RouteStep step) {
  __shared__ RouteCache caches[kRouteTokens];
  ptx::follow_previous_kernel();
  const int64_t token = int64_t{blockIdx.x} * kRouteTokens + threadIdx.y;
  if (token >= step.tokens) return;
  const T* logits = static_cast<const T*>(step.logits) + token * step.stride;
  route_token(step, token, Warp{static_cast<int>(threadIdx.x)}, caches[threadIdx.y],
              [&](int expert) { return static_cast<float>(logits[expert]); });
}

}  // namespace

const void* route_entry(Dtype dtype) {
  return reinterpret_cast<const void*>(dtype == Dtype::kBf16   ? route_tokens<Bf16>
                                       : dtype == Dtype::kFp16 ? route_tokens<Fp16>
                                                               : route_tokens<float>);
}

}  // namespace anyfp4::core
