// The warp that takes a block's jobs, and reports them done.
//
// Finding a job is a chain of loads: the ticket, the tile, its slots, their scales. With a warp of
// its own, that chain runs while the last job is still being loaded.
#pragma once

#include "cuda/jobs/shared.cuh"
#include "cuda/ptx/flags.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/stages/elements.cuh"

namespace anyfp4::core::jobs {

template <typename Config>
class Scheduler {
  using Memory = Shared<Config>;
  static constexpr Design kDesign = Config::kDesign;
  static constexpr Kernel kKernel = kDesign.kernel;
  static constexpr int kBandSlabs = kDesign.band_slabs();

 public:
  __device__ Scheduler(const Params& params, Memory& shared)
      : params_(params), shared_(shared), next_(shared.job_ring()), oldest_(shared.job_ring()) {}

  __device__ __forceinline__ void run() {
    const Schedule& schedule = params_.gemms[0].step.schedule;
    const uint32_t tiles = is_linear() ? schedule.tile_count : read_routing(&schedule.tally->tiles);
    JobOrder::Run run;
    for (uint32_t ticket; job_of(ticket = next_ticket()) < params_.order.jobs(tiles);) {
      auto [place, tile, readers] = look_up(params_.order.place(job_of(ticket), tiles, run), tiles);
      if (kDesign.serves_linear && !cut_for_last_wave(ticket, tile)) continue;
      if (!kDesign.scales_rows() || place.phase != kQuantizing) {
        describe_gemm(place, tile, readers);
      } else if (!describe_quantizing(place, tile)) {
        continue;
      }
      publish();
      // No job is reported during the wait below. If the new one is long, those before it end
      // sooner than that wait would.
      const int steps = params_.gemms[place.phase / kDownGemm].steps;
      const bool is_long = place.phase != kQuantizing &&
                           steps > (Memory::kStages + Memory::kAskStages) * Memory::kSteps;
      retire_down_to(is_long ? 1 : Memory::kJobs - 1);
      // Not sooner, since a job taken early may end up waiting on a slow block.
      Memory::wait_to_be_asked();
    }
    if (threadIdx.x == 0) shared_.rest.jobs[next_.stage()].tokens = 0;
    publish();
    retire_down_to(1);
  }

 private:
  __device__ bool is_linear() const {
    return kDesign.serves_linear && params_.gemms[0].step.stage == Stage::kLinear;
  }

  // A linear layer's jobs are alike, and none waits for another.
  __device__ uint32_t next_ticket() {
    return is_linear() ? blockIdx.x + gridDim.x * taken_++ : count_once(params_.tickets);
  }

  __device__ uint32_t job_of(uint32_t ticket) const {
    return kDesign.serves_linear ? params_.last_wave.job(ticket) : ticket;
  }

  // A short tile may leave a piece no token, and then there is no job.
  __device__ bool cut_for_last_wave(uint32_t ticket, TokenTile& tile) const {
    const LastWave& wave = params_.last_wave;
    if (!wave.has(ticket)) return true;
    const int each = kKernel.tokens >> wave.halvings;
    const int before = wave.piece(ticket) * each;
    tile = {0, tile.first + before, min(tile.count - before, each)};
    return tile.count > 0;
  }

  // For the whole warp. atomicAdd() would come with a vote and a shuffle, to pool the lanes.
  __device__ static int count_once(void* counter) {
    return uniform(threadIdx.x == 0 ? atomicInc(static_cast<uint32_t*>(counter), INT_MAX) : 0);
  }

  __device__ TokenTile* tile_at(uint32_t index) const {
    return params_.gemms[0].step.schedule.tiles + index;
  }

  // If its count shows a job's inputs to be there, the job needs no other load to wait for them.
  __device__ TokenTile acquire_tile(uint32_t index) const {
    const auto* words = reinterpret_cast<const int4*>(tile_at(index));
    return std::bit_cast<TokenTile>(ptx::load_acquiring(words));
  }

  struct Found {
    JobOrder::Place place;
    TokenTile tile;
    uint32_t readers;
  };

  // An expert's tiles follow each other, so one load of 32 shows which have the same weights.
  __device__ __forceinline__ Found look_up(JobOrder::Place place, uint32_t tiles) const {
    if (is_linear()) {
      place = params_.order.in_group(place, 0, tiles);
      const int first = place.tile * kKernel.tokens;
      const int count = min(params_.gemms[0].step.schedule.slots - first, kKernel.tokens);
      return {place, {0, first, count}, tiles};
    }
    if (params_.order.most_in_group == 1) return {place, acquire_tile(place.tile), 1};
    const uint32_t window = place.tile / 32 * 32;
    const uint32_t own = window + threadIdx.x;
    const TokenTile loaded = own < tiles ? acquire_tile(own) : TokenTile{-1};
    const auto of_tile = [&](int value) { return __shfl_sync(~0U, value, place.tile); };
    const int expert = of_tile(loaded.expert);
    const uint32_t alike = __ballot_sync(~0U, loaded.expert == expert);
    const uint32_t first = window + __ffs(alike) - 1;
    const uint32_t readers = __popc(alike);
    if (place.phase != kQuantizing) place = params_.order.in_group(place, first, first + readers);
    return {place,
            {expert, of_tile(loaded.first), of_tile(loaded.count), of_tile(loaded.finished)},
            readers};
  }

  // A short tile may leave it no row, and then there is no job.
  __device__ bool describe_quantizing(const JobOrder::Place& place, const TokenTile& tile) {
    const int share = ceil_div(tile.count, static_cast<int>(params_.order.parts[kQuantizing]));
    const int rows = min(share, tile.count - static_cast<int>(place.part) * share);
    if (rows <= 0) return false;
    if (threadIdx.x == 0) {
      Job<Config>& job = shared_.rest.jobs[next_.stage()];
      job.phase = kQuantizing;
      job.tile = place.tile;
      job.first = tile.first + place.part * share;
      job.tokens = rows;
      job.steps = ceil_div(rows, params_.intermediate.stage_rows);
    }
    wait_for_inputs(place.tile, tile.finished, 0);
    return true;
  }

  __device__ __forceinline__ void describe_gemm(const JobOrder::Place& place, const TokenTile& tile,
                                                int readers) {
    const JobGemm& gemm = params_.gemms[place.phase / kDownGemm];
    const GemmStep& step = gemm.step;
    const Packed& weights = step.weights;
    const auto [expert, first, tokens, finished] = tile;
    const uint32_t k_parts = params_.k_parts;
    const uint32_t row_block = kDesign.serves_linear ? place.part / k_parts : place.part;
    const uint32_t k_part = kDesign.serves_linear ? place.part % k_parts : 0;
    const int first_row = gemm.first_band(row_block) * kBandSlabs * kSlabRows;

    Job<Config>& job = shared_.rest.jobs[next_.stage()];
    for (int row = 4 * threadIdx.x; row < min(job.kRows, weights.geometry.rows - first_row);
         row += 4 * 32) {
      const int64_t index = weights.row_index(expert, first_row + row);
      const uint32_t scales = ptx::shared_address(job.row_scales + row);
      if (kDesign.layout == Layout::kBlackwell && weights.expert_scales != nullptr) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::copy_async<4>(scales + 4 * i, weights.expert_scales + expert);
        }
      } else {
        ptx::copy_async<16>(scales, weights.row_scales + index);
      }
      ptx::copy_async<16>(ptx::shared_address(job.bias + row), weights.bias + index, true,
                          weights.bias != nullptr && k_part == 0);
    }
    if (threadIdx.x == 0) {
      job.phase = place.phase;
      job.tile = place.tile;
      job.expert = expert;
      job.first = first;
      job.tokens = tokens;
      job.first_row = first_row;
      job.first_strip = expert * (weights.geometry.rows / kStripRows) + first_row / kStripRows;
      job.slabs = (gemm.bands + (row_block < gemm.wide_blocks ? gemm.more_bands : 0)) * kBandSlabs;
      job.steps = gemm.steps;
      job.readers = readers;
      if constexpr (kDesign.serves_linear) {
        job.k_part = k_part;
        job.first_step = k_part * gemm.steps / k_parts;
        job.steps = (k_part + 1) * gemm.steps / k_parts - job.first_step;
      }
    }

    // Where they are quantized, the tokens' scales are among them.
    if (place.phase == kDownGemm) {
      wait_for_inputs(place.tile, finished, kDesign.scales_rows() ? tokens : 0);
    }

    describe_tokens(step, tile, job);
  }

  // One kind of load at a time, so that a lane's are all in flight together.
  __device__ __forceinline__ void describe_tokens(const GemmStep& step, const TokenTile& tile,
                                                  Job<Config>& job) const {
    constexpr int kOwn = ceil_div(kKernel.tokens, 32);
    const AtomicSum& sum = params_.atomic_sum;
    const bool gathers = step.stage == Stage::kExpertsUp;
    uint32_t rows[kOwn];
    uint32_t tokens[kOwn] = {};
    float factors[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      rows[i] = tile.first + min(static_cast<int>(threadIdx.x) + 32 * i, tile.count - 1);
      factors[i] = Config::sums_factor(step.weights.scale_code);
    }
    if (gathers || sum.enabled) {
      int slots[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) slots[i] = read_routing(step.schedule.slot_of_row + rows[i]);
      // A GEMM is linear, so a weight on its input can wait until the epilogue too.
      if (step.weights_on_input) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) factors[i] *= step.routing.input_weight(slots[i]);
      } else if (!gathers) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          factors[i] *= step.routing.output_weight(slots[i], sum.weighted, sum.scale);
        }
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        tokens[i] = static_cast<uint32_t>(slots[i]) / step.routing.top_k;
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn && kDesign.scales_rows(); ++i) {
      factors[i] *= __ldcg(step.x_scales + (gathers ? tokens[i] : rows[i]));
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (const int place = threadIdx.x + 32 * i; place < kKernel.tokens) {
        job.token_at[place] = tokens[i];
        job.factors[place] = factors[i];
      }
    }
  }

  // Some of the jobs that it waits for may be this block's own.
  __device__ void wait_for_inputs(uint32_t tile, int finished, int quantized_rows) {
    const int wanted = params_.order.parts[kFirstGemm] + quantized_rows;
    __syncwarp();  // One lane may have acquired that for all.
    if (__all_sync(~0U, finished >= wanted)) return;
    while (__any_sync(~0U, ptx::load_acquiring(&tile_at(tile)->finished) < wanted)) {
      retire_down_to(Memory::kJobs);
    }
  }

  __device__ void publish() {
    ptx::arrive_after_copies(next_.full());
    ptx::arrive(next_.full(), 1);
    next_.advance();
    ++open_;
  }

  // Waits until at most `most` jobs are open, and retires any others that have ended. The fence
  // before a report takes a microsecond, which is why the consumers don't report for themselves.
  __device__ void retire_down_to(int most) {
    for (; open_ > most || (open_ > 0 && __all_sync(~0U, oldest_.is_released())); --open_) {
      oldest_.wait_until_released();
      const Job<Config>& job = shared_.rest.jobs[oldest_.stage()];
      if (threadIdx.x == 0 && job.phase != kDownGemm && params_.order.parts[kDownGemm] > 0) {
        ptx::add_releasing(&tile_at(job.tile)->finished, job.phase == kQuantizing ? job.tokens : 1);
      }
      if (params_.discards && job.phase == kDownGemm) discard_if_last(job);
      oldest_.advance();
    }
  }

  // Left alone, L2 would write the tile's intermediate to memory, and among the reads of weights a
  // byte written costs as much as several read. Lines that other tiles have a part in stay.
  __device__ void discard_if_last(const Job<Config>& job) const {
    const auto& parts = params_.order.parts;
    const int all = parts[kFirstGemm] + (kDesign.scales_rows() ? job.tokens : 0) + parts[kDownGemm];
    if (count_once(&tile_at(job.tile)->finished) < all - 1) return;
    const GemmStep& down = params_.gemms[1].step;
    const auto row_bytes = static_cast<uint32_t>((kKernel.quantizes() ? 1 : 2) * down.x_stride);
    const auto start = reinterpret_cast<uintptr_t>(ptx::offset_by(down.x, job.first, row_bytes));
    ptx::discard_whole_lines(start, start + uint64_t{row_bytes} * job.tokens);
  }

  const Params& params_;
  Memory& shared_;
  Ring<Memory::kJobs> next_;
  Ring<Memory::kJobs> oldest_;
  int open_ = 0;
  uint32_t taken_ = 0;
};

}  // namespace anyfp4::core::jobs
