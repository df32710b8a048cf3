// How the consumer warps share out a job.
//
// A warp takes two neighbouring strips. Where the job has too few for all the warps, they share out
// its tokens too. Warps four apart have one scheduler, and then the same rows.
#pragma once

#include "cuda/jobs/shared.cuh"

namespace anyfp4::core::sm120_tiled {

constexpr int kStrips = 2;  // to a warp

template <typename Config>
struct Part {
  static constexpr Kernel kKernel = Config::kDesign.kernel;
  static constexpr int kEights = kKernel.tokens / 8 * kKernel.strips / kStrips;  // at most
  using Sums = float[kEights][kStrips][4];

  // Scales and factors are loaded 32 tokens at a time. With at most four ways, that stays in the
  // tile.
  __device__ Part(int slabs, int job_tokens, int warp) {
    static_assert(kKernel.warps() == 8 && kKernel.tokens == 4 * 32);
    const int halvings = slabs > 2 ? 0 : 3 - slabs;
    const int each = 8 * ((job_tokens + (8 << halvings) - 1) >> (3 + halvings));
    first_strip = (warp & 7 >> halvings) * kStrips;
    first_token = (warp >> (3 - halvings)) * each;
    tokens = first_strip < 4 * slabs ? min(each, job_tokens - first_token) : 0;
  }

  __device__ bool empty() const { return tokens <= 0; }

  int first_strip;  // of the job's, like the next
  int first_token;
  int tokens;
};

}  // namespace anyfp4::core::sm120_tiled
