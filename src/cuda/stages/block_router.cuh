// Routes one token with a whole block, to the same bits as route_token() with a warp.
//
// A warp takes one expert after another, which for a top-22 is most of a decode step's time. Here
// no step depends on top_k. Experts are dealt into 32 buckets, and one that top_k buckets' bests
// beat is out. The few that are left find their places by counting each other.
#pragma once

#include "cuda/block_router.h"
#include "cuda/ptx/memory.cuh"
#include "layer/route_token.h"
#include "layer/steps.h"

namespace anyfp4::core {

// The lanes of route_token().
struct WarpLanes {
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

// For blocks of 32 threads along x.
class BlockRouter {
 public:
  __device__ BlockRouter(const RouteStep& step, RouterChoice& choice, RouterScratch& scratch,
                         int warp, int warps)
      : step_(step), choice_(choice), scratch_(scratch), warp_(warp), warps_(warps) {}

  // For the whole block. It reads nothing, so it can come before the wait for the previous kernel.
  __device__ void prepare() const {
    if (warp_ == 0) {
      scratch_.bucket_bests[threadIdx.x] = 0;
      scratch_.candidate_count = 0;
      for (const float* values : {step_.logit_bias, step_.correction_bias, step_.expert_scale}) {
        if (values != nullptr && 32 * threadIdx.x < step_.experts) {
          ptx::prefetch_line(values + 32 * threadIdx.x);
        }
      }
    }
    __syncthreads();
  }

  // For the whole block. Leaves the ids in the RouterChoice.
  __device__ void choose(int64_t token) const {
    find_merits(token);
    const bool grouped = step_.top_groups < step_.groups;
    const uint32_t groups = grouped ? best_groups() : 0;
    const auto is_allowed = [&](int e) {
      return !grouped || (groups >> e / group_size() & 1) != 0;
    };
    for_each_expert([&](int e) {
      if (is_allowed(e)) atomicMax(&scratch_.bucket_bests[threadIdx.x], rank(e) >> 32);
    });
    __syncthreads();
    for_each_expert([&](int e) {
      const uint64_t own = rank(e);
      if (buckets_above(own >> 32) < step_.top_k && is_allowed(e)) {
        scratch_.candidates[atomicAdd(&scratch_.candidate_count, 1)] = own;
      }
    });
    __syncthreads();
    const int count = scratch_.candidate_count;
#pragma unroll 1
    for (int i = warp_; i < count; i += warps_) {
      const uint64_t own = scratch_.candidates[i];
      int above = 0;
#pragma unroll 1
      for (int j = threadIdx.x; j < count; j += 32) above += scratch_.candidates[j] > own ? 1 : 0;
      above = __reduce_add_sync(~0U, above);
      if (threadIdx.x == 0 && above < step_.top_k) choice_.ids[above] = index_of(own);
    }
    __syncthreads();
  }

  // These two are for one warp.
  __device__ void store_ids(int64_t token) const {
    if (has_place()) step_.ids[token * step_.top_k + threadIdx.x] = choice_.ids[threadIdx.x];
  }

  __device__ void store_weights(int64_t token) const {
    const Scores scores = measured();
    const int expert = choice_.ids[has_place() ? threadIdx.x : 0];
    const float score = has_place() ? scores.score(choice_.z[expert]) : 0;
    const float weight = scores.weight(expert, score, lanes().sum(score));
    if (has_place()) step_.weights[token * step_.top_k + threadIdx.x] = weight;
  }

 private:
  __device__ static WarpLanes lanes() { return {static_cast<int>(threadIdx.x)}; }
  __device__ bool has_place() const { return threadIdx.x < step_.top_k; }
  __device__ int group_size() const { return step_.experts / step_.groups; }
  __device__ uint64_t rank(int e) const { return rank_of(scratch_.merits[e], e); }

  // A thread always gets the same ones, so it needs no barrier to read what it wrote of them.
  template <typename Visitor>
  __device__ void for_each_expert(Visitor visit) const {
#pragma unroll 1
    for (int e = 32 * warp_ + threadIdx.x; e < step_.experts; e += 32 * warps_) visit(e);
  }

  __device__ Scores measured() const {
    Scores scores(step_);
    scores.measure(lanes(), [&](int e) { return choice_.z[e]; });
    return scores;
  }

  __device__ void find_merits(int64_t token) const {
    const auto* logits =
        static_cast<const uint8_t*>(step_.logits) + token * step_.stride * bytes_of(step_.dtype);
    // All three loads are in flight together. The correction waits in the merit's place.
    for_each_expert([&](int e) {
      const float correction = value_or_zero(step_.correction_bias, e);
      const float bias = value_or_zero(step_.logit_bias, e);
      choice_.z[e] = read_weight(logits, step_.dtype, e) + bias;
      scratch_.merits[e] = correction;
    });
    Scores scores(step_);
    if (step_.scoring == Scoring::kSoftmax && !scores.merit_is_z()) {
      __syncthreads();
      scores = measured();
    }
    for_each_expert(
        [&](int e) { scratch_.merits[e] = scores.merit(choice_.z[e], scratch_.merits[e]); });
  }

  // A bit for each.
  __device__ uint32_t best_groups() const {
    const int size = group_size();
    __syncthreads();
#pragma unroll 1
    for (int group = warp_; group < step_.groups; group += warps_) {
      BestTwo two;
#pragma unroll 1
      for (int i = threadIdx.x; i < size; i += 32) two.add(scratch_.merits[group * size + i]);
#pragma unroll
      for (int bit = 1; bit < 32; bit *= 2) {
        const float second = __shfl_xor_sync(~0U, two.second, bit);
        two.add(__shfl_xor_sync(~0U, two.best, bit));
        two.add(second);
      }
      if (threadIdx.x == 0) scratch_.group_ranks[group] = rank_of(two.of_group(size), group);
    }
    __syncthreads();
    const uint64_t own = threadIdx.x < step_.groups ? scratch_.group_ranks[threadIdx.x] : 0;
    int above = 0;
#pragma unroll 4
    for (int group = 0; group < step_.groups; ++group) {
      above += scratch_.group_ranks[group] > own ? 1 : 0;
    }
    return __ballot_sync(~0U, above < step_.top_groups);
  }

  __device__ int buckets_above(uint32_t own) const {
    int above = 0;
#pragma unroll
    for (const uint32_t best : scratch_.bucket_bests) above += best > own ? 1 : 0;
    return above;
  }

  const RouteStep& step_;
  RouterChoice& choice_;
  RouterScratch& scratch_;
  const int warp_;
  const int warps_;
};

}  // namespace anyfp4::core
