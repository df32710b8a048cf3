// Routing from logits, with a warp to a token or, where they are few, a block.

#include "cuda/entry_points.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/stages/block_router.cuh"

namespace anyfp4::core {
namespace {

template <typename T>
__global__ void __launch_bounds__(32 * kRouteTokens)
    route_tokens(const __grid_constant__ RouteStep step) {
  __shared__ RouteCache caches[kRouteTokens];
  ptx::follow_previous_kernel();
  const int64_t token = int64_t{blockIdx.x} * kRouteTokens + threadIdx.y;
  if (token >= step.tokens) return;
  const T* logits = static_cast<const T*>(step.logits) + token * step.stride;
  route_token(step, token, WarpLanes{static_cast<int>(threadIdx.x)}, caches[threadIdx.y],
              [&](int expert) { return static_cast<float>(logits[expert]); });
}

__global__ void __launch_bounds__(32 * kRouteWarps)
    route_by_blocks(const __grid_constant__ RouteStep step) {
  __shared__ RouterChoice choice;
  __shared__ RouterScratch scratch;
  const BlockRouter router(step, choice, scratch, threadIdx.y, kRouteWarps);
  router.prepare();
  ptx::follow_previous_kernel();
  // is_padding() would wait for this load. As it is, those of the logits follow it at once.
  const uint8_t padding = step.padding != nullptr ? read_routing(step.padding + blockIdx.x) : 0;
  router.choose(blockIdx.x);
  if (threadIdx.y > 0) return;
  if (padding != 0)
    return route_nowhere(step, blockIdx.x, WarpLanes{static_cast<int>(threadIdx.x)});
  router.store_ids(blockIdx.x);
  router.store_weights(blockIdx.x);
}

}  // namespace

const void* block_route_entry() { return reinterpret_cast<const void*>(route_by_blocks); }

const void* route_entry(Dtype dtype) {
  return reinterpret_cast<const void*>(dtype == Dtype::kBf16   ? route_tokens<Bf16>
                                       : dtype == Dtype::kFp16 ? route_tokens<Fp16>
                                                               : route_tokens<float>);
}

}  // namespace anyfp4::core
