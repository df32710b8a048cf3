// The three warps that keep a block's ring full.
//
// TMA brings the weights, but it can't gather, so an up job's rows come by cp.async. Steps of 128
// bytes are swizzled as it would have. Beside busy tensor cores a warp issues only about one
// instruction in ten cycles, so a copy is just one: its addresses are ready, and the offsets are
// constants.
#pragma once

#include "cuda/jobs/weight_copies.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/tensor_map.h"

namespace anyfp4::core::jobs {

template <typename Config>
class Loader {
  using Memory = Shared<Config>;
  static constexpr Design kDesign = Config::kDesign;
  static constexpr Kernel kKernel = kDesign.kernel;
  static constexpr int kStepBytes = kDesign.step_bytes();
  static constexpr int kRowBytes = std::min(kStepBytes, kInputRowBytes);  // The rest are scales.
  static constexpr int kScalePasses =
      kRowBytes < kStepBytes ? ceil_div(kKernel.tokens, kLoaderThreads) : 0;
  static constexpr int kPieces = kRowBytes / 16;
  static constexpr bool kSwizzled = kPieces == 8;
  // In a *pass* each thread copies one piece, and the pieces follow each other in shared memory.
  static constexpr int kMostPasses = ceil_div(kKernel.tokens * kPieces, kLoaderThreads);
  static constexpr int kRoundStages = 4 / Memory::kSteps;  // between updates of the addresses
  static constexpr int kStageBytes = Memory::kSteps * kStepBytes;  // of a row of x
  static_assert(Memory::kSteps == 1 || !(kDesign.serves_linear || kDesign.in_records()));

 public:
  __device__ Loader(const Params& params, Memory& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), ring_(shared.stage_ring()) {}

  __device__ __forceinline__ void run() {
    for (auto jobs = shared_.job_ring();; jobs.advance()) {
      jobs.wait_until_full();
      const Job<Config>& job = shared_.rest.jobs[jobs.stage()];
      const int tokens = uniform(job.tokens);
      if (tokens == 0) break;
      if (job.quantizes()) {
        load_to_quantize(job, tokens);
        continue;
      }
      if (kDesign.boxes_rows && job.gemm(params_).step.stage == Stage::kExpertsDown) {
        load_boxes(job, tokens);
        continue;
      }
      constexpr int kStep = 2 * kLoaderThreads;
      with_constant<kStep, round_up(kKernel.tokens * kPieces, kStep), kStep>(
          tokens * kPieces,
          [&]<int kAll>() { load<std::min(kAll / kLoaderThreads, kMostPasses)>(job, tokens); });
    }
    // A thread's copies must not outlive it.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  // The rows follow each other, so a stage is one copy.
  __device__ void load_to_quantize(const Job<Config>& job, int rows) {
    const Intermediate& step = params_.intermediate;
    const uint8_t* from = step.rows + int64_t{uniform(job.first)} * step.row_bytes;
    if (warp_ == 0) Memory::ask_for_job();
    if (warp_ == 1) ptx::fence_async_proxy_global();  // Ordinary stores wrote them.
#pragma unroll 1
    for (; rows > 0; rows -= step.stage_rows, ring_.advance()) {
      const uint32_t bytes = min(rows, step.stage_rows) * step.row_bytes;
      ring_.wait_until_empty();
      if (warp_ == 1 && ptx::elect()) {
        ptx::arrive_expecting(ring_.full(), bytes);
        ptx::copy_bytes(shared_.rows_to_quantize(ring_.stage()), from, bytes, ring_.full());
      }
      ptx::arrive_after_copies(ring_.full());
      from += bytes;
    }
  }

  __device__ int stage_to_ask_at(int stages) const {
    return warp_ == 0 ? max(stages - Memory::kAskStages, 0) / kRoundStages * kRoundStages : -1;
  }

  // The warps share out the boxes, and one lane arrives for each. The last box may reach into the
  // next tile's rows, whatever state they are in, since nothing stores their sums.
  __device__ __forceinline__ void load_boxes(const Job<Config>& job, int tokens) {
    static_assert(!kDesign.boxes_rows || (kStageBytes == kInputRowBytes && !kDesign.serves_linear));
    constexpr int kBoxBytes = kBoxTokens * kInputRowBytes;
    constexpr int kWarps = kLoaderThreads / 32;
    const int stages = uniform(job.steps);
    const WeightCopies<Config> weights(job, job.gemm(params_));
    const uint64_t policy = cache_policy_for(uniform(job.readers));
    const int first = ceil_div(tokens, kBoxTokens) * warp_ / kWarps;
    const int boxes = ceil_div(tokens, kBoxTokens) * (warp_ + 1) / kWarps - first;
    const int row = uniform(job.first) + first * kBoxTokens;
    const int asks_at = stage_to_ask_at(stages);
    ptx::fence_async_proxy_global();  // Ordinary stores wrote them.
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring_.advance()) {
      if (stage == asks_at) Memory::ask_for_job();
      ring_.wait_until_empty();
      if (!ptx::elect()) continue;
      if (warp_ == 0) {
        weights.copy(ptx::shared_address(shared_.weights[ring_.stage()]), stage, ring_.full(),
                     policy);
      }
      ptx::arrive(ring_.full(), 31);
      ptx::arrive_expecting(ring_.full(), boxes * kBoxBytes);
      const uint32_t to = ptx::shared_address(shared_.inputs[ring_.stage()]) + first * kBoxBytes;
#pragma unroll
      for (int box = 0; box < ceil_div(kKernel.tokens, kBoxTokens * kWarps); ++box) {
        if (box == boxes) break;
        ptx::copy_box(to + box * kBoxBytes, &params_.rows, stage * (kInputRowBytes / 2),
                      row + box * kBoxTokens, ring_.full(), kEvictNormally);
      }
    }
    __syncwarp();
  }

  // Missing tokens, and strips past the expert's end, give junk that nothing stores.
  template <int kPasses>
  __device__ __forceinline__ void load(const Job<Config>& job, int tokens) {
    const JobGemm& gemm = job.gemm(params_);
    const int stages = ceil_div(uniform(job.steps), Memory::kSteps);
    const WeightCopies<Config> weights(job, gemm);
    const uint64_t policy = cache_policy_for(uniform(job.readers));
    const int first_step = kDesign.serves_linear ? uniform(job.first_step) : 0;

    const uint32_t thread = 32 * warp_ + threadIdx.x;
    const uint32_t token = kSwizzled ? 4 * warp_ + threadIdx.x / 8 : thread / kPieces;
    const uint32_t piece = (kSwizzled ? threadIdx.x : thread) % kPieces;
    const auto token_in = [&](int pass) {
      return token + (piece + pass * kLoaderThreads) / kPieces;
    };
    const auto piece_in = [&](int pass) { return (piece + pass * kLoaderThreads) % kPieces; };
    const auto* x = static_cast<const uint8_t*>(gemm.step.x) + first_step * kStepBytes;
    const auto stride = static_cast<uint32_t>((kKernel.quantizes() ? 1 : 2) * gemm.step.x_stride);
    const bool gathers = gemm.step.stage == Stage::kExpertsUp;
    const uint32_t first_row = job.first;
    const auto row_at = [&](uint32_t place) {
      return gathers ? job.token_at[min(place, kKernel.tokens - 1)] : first_row + place;
    };
    const uint8_t* from[kPasses + kScalePasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      from[pass] = ptx::offset_by(x + 16 * piece_in(pass), row_at(token_in(pass)), stride);
    }
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      const uint32_t row = row_at(thread + pass * kLoaderThreads);
      from[kPasses + pass] = ptx::offset_by(x + kRowBytes, row, stride);
    }
    const uint32_t to = ptx::shared_address(shared_.inputs) + token * kRowBytes +
                        (kSwizzled ? piece ^ token % 8 : piece) * 16;
    int bytes_left = 2 * gemm.step.inputs - first_step * kStepBytes - 16 * piece;

    const int asks_at = stage_to_ask_at(stages);
#pragma unroll 1
    for (int first = 0; first < stages; first += kRoundStages) {
      if (first == asks_at) Memory::ask_for_job();
#pragma unroll
      for (int i = 0; i < kRoundStages; ++i, ring_.advance()) {
        if (i > 0 && first + i == stages) return;
        ring_.wait_until_empty();
        if (warp_ == (i + 1) % 3 && ptx::elect()) {
          weights.copy(ptx::shared_address(shared_.weights[ring_.stage()]), first_step + first + i,
                       ring_.full(), policy);
        }
        const uint32_t stage_to = to + ring_.stage() * sizeof(typename Memory::Inputs);
#pragma unroll
        for (int step = 0; step < Memory::kSteps; ++step) {
          const int offset = i * kStageBytes + step * kStepBytes;
#pragma unroll
          for (int pass = 0; pass < kPasses; ++pass) {
            // With twelve tokens to a pass, every other one needs the other half of the swizzle.
            // Quantized rows are padded to whole steps.
            ptx::copy_async<16>((stage_to ^ (kSwizzled ? pass % 2 * 64 : 0)) +
                                    step * kKernel.tokens * kRowBytes + pass * kLoaderThreads * 16,
                                from[pass] + offset, pass < kPasses - 2 || token_in(pass) < tokens,
                                kKernel.quantizes() || offset < bytes_left);
          }
        }
#pragma unroll
        for (int pass = 0; pass < kScalePasses; ++pass) {
          const int own = thread + pass * kLoaderThreads;
          ptx::copy_async<16>(
              ptx::shared_address(shared_.inputs[ring_.stage()]) + Memory::scales_of(own),
              from[kPasses + pass] + i * kStageBytes, own < tokens);
        }
        ptx::arrive_after_copies(ring_.full());
      }
#pragma unroll
      for (const uint8_t*& row : from) row = ptx::opaque(row + kRoundStages * kStageBytes);
      bytes_left -= kRoundStages * kStageBytes;
    }
  }

  const Params& params_;
  Memory& shared_;
  const int warp_;
  Ring<Memory::kStages> ring_;
};

}  // namespace anyfp4::core::jobs
