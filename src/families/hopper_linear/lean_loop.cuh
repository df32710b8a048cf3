// A consumer warpgroup's way through the ring, where three of them have 256 tokens each.
//
// They get 160 registers, and ptxas keeps wgmma's operands out of the first 24. Beside the sums
// that leaves room for one A operand, so a warpgroup waits for each MMA before it issues the next,
// and the others keep the tensor cores busy meanwhile. To make that gap short, it decodes ahead
// into the low registers, and has only four copies left to do after the wait.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/operands.cuh"
#include "families/hopper_linear/pipeline.cuh"

namespace anyfp4::core::hopper_linear {

template <typename T, int kBlock, int kIndex>
class LeanLoop {
  static constexpr Kernel kKernel = kKernels[kIndex];
  static constexpr WgmmaLayout kLayout{kKernel};
  static constexpr int kStripBytes = kLayout.stage_tiles * TiledLayout::tile_bytes(kBlock);
  static constexpr bool kFp8 = kKernel.is_fp8();
  static_assert(kLayout.stage_steps == 1 && kKernel.k_warps == 1);
  using In = std::conditional_t<kFp8, Fp8, T>;
  using Sums = float[kKernel.tokens / 8][4];

 public:
  __device__ LeanLoop(const Params& params, uint32_t shared, int strip, int /*first_stage*/)
      : params_(params),
        shared_(shared),
        strip_(strip),
        inputs_(__shfl_sync(~0U, ptx::operand_address(shared + kLayout.inputs), 0)) {}

  // As MainLoop's. Its state is made anew for each tile, since the epilogue has no room for it and
  // ptxas would then spill it in the loop too.
  __device__ __forceinline__ void multiply(int steps, int /*tokens*/, int arrivals, Sums& sums) {
    Operands<In, kBlock> weights(shared_ + kLayout.weights + ptx::opaque(strip_) * kStripBytes,
                                 shared_ + kLayout.table, params_.gemm.weights.scale_code);
    const uint32_t done = __shfl_sync(~0U, done_, 0);
    Ring<kLayout.stages> ring(shared_ + kLayout.barriers, done % kLayout.stages,
                              done / kLayout.stages);
    done_ = (done + steps) % (2 * kLayout.stages);
    const auto offset = [&] { return ring.stage() * kLayout.weight_bytes; };
    const auto open_stage = [&] {
      ring.wait_until_full();
      if constexpr (kFp8) weights.read_scales(offset());
    };
    // A whole step of FP8 wouldn't fit.
    const auto read_start = [&] {
      if constexpr (kFp8) {
        weights.read_half(offset(), 0);
        weights.read_magnitudes();
      } else {
        weights.read(offset());
      }
    };

    uint32_t next[4];
    uint32_t spent = 0;  // the "empty" barrier of the last step's stage
    ptx::pin(sums);
    open_stage();
    read_start();
    weights.decode(0, next);
#pragma unroll 1
    do {
      const uint32_t x = inputs_ + ring.stage() * (kLayout.input_bytes / 16);
      const uint32_t empty = ring.empty();
#pragma unroll
      for (int mma = 0; mma < 4; ++mma) {
        issue(sums, next, x + 2 * mma);
        if (mma == 0 && spent != 0) release(spent, arrivals);
        if constexpr (kFp8) {
          if (mma == 0) weights.read_half(offset(), 1);
        }
        // The last step reads its own stage again, in vain, which is cheaper than branches.
        if (mma == 1 && steps > 1) ring.advance();
        if (mma == 2) open_stage();
        weights.decode((mma + 1) % 4, next);
        ptx::pin(next);
        if (mma == 2) read_start();
        ptx::end_basic_block(params_.one);
        ptx::wgmma_wait<0>();
      }
      spent = empty;
    } while (--steps > 0);
    release(spent, arrivals);
    ptx::pin(sums);
  }

 private:
  // ptxas would optimize a plain copy away, and then lack a second operand. It also refuses any one
  // instruction that wouldn't fit the 128 registers of the launch, hence the halves.
  __device__ __forceinline__ void issue(Sums& sums, const uint32_t (&decoded)[4],
                                        uint32_t x) const {
    constexpr int kHalf = kKernel.tokens / 2;
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = decoded[i] * params_.one;
    ptx::pin(a);
    ptx::wgmma_fence();
    ptx::wgmma<In, kHalf>(sums, a, x);
    ptx::wgmma<In, kHalf, kHalf / 8>(sums, a, x + kHalf * kInputRowBytes / 16);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void release(uint32_t barrier, int arrivals) const {
    if (!ptx::elect()) return;
    ptx::arrive(barrier, arrivals);
    if (params_.paired)
      ptx::arrive_in_cluster(ptx::in_block(barrier, 1 - blockIdx.x % 2), arrivals);
  }

  const Params& params_;
  const uint32_t shared_;
  const uint32_t strip_;
  const uint32_t inputs_;
  uint32_t done_ = 0;  // steps, modulo two laps of the ring
};

}  // namespace anyfp4::core::hopper_linear
