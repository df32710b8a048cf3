// Where a warpgroup's 16-bit results go, once output.cuh has transposed a slice of them.
//
// A *sheet* is 16 lines of 128 bytes, swizzled. A line has a slab's 64 outputs for one token or,
// after a gate, its 32 for two tokens that are 16 apart. A sink has:
//   take(first, from)  reads the slice that starts at that token, straight after its barrier
//   pass_on(first)     sends it out, while the next slice is being made
//   end(first)         the same for the last
#pragma once

#include "cuda/jobs/records.cuh"
#include "cuda/jobs/shared.cuh"
#include "cuda/ptx/hinted_stores.cuh"

namespace anyfp4::core::jobs {

template <typename Config, bool kHasGate>
struct Slices {
  static constexpr bool kGated = kHasGate;
  static constexpr int kSheets = Config::kDesign.slice_lines / 16;
  static constexpr int kSheetBytes = 16 * 128;
  static constexpr int kSheetTokens = kGated ? 32 : 16;
  static constexpr int kTokens = kSheets * kSheetTokens;
};

// A warp's part in getting one slab of a job out.
template <typename Config>
struct Slab {
  const Job<Config>& job;
  int tokens;
  int first_row;
  int warp;  // of its warpgroup
  uint32_t buffers;
};

// An MoE's rows between its steps have no gaps between them.
template <typename Config>
__device__ uint32_t stride_of(const GemmStep& step) {
  return Config::kDesign.serves_linear ? step.out_stride : step.outputs;
}

// A thread moves 16 bytes of each sheet to its slot's row or, with kAdds, adds them to its token's.
template <typename T, typename Config, bool kHasGate, bool kAdds = false>
class RowSink : public Slices<Config, kHasGate> {
  using Slice = Slices<Config, kHasGate>;

 public:
  using Out = T;

  __device__ RowSink(const GemmStep& step, const Slab<Config>& slab,
                     uint64_t policy = kEvictNormally)
      : job_(slab.job), policy_(policy) {
    const uint32_t lane = threadIdx.x;
    const int line = slab.warp * 4 + lane / 8;
    read_at_ = slab.buffers + line * 128 + (lane ^ line) % 8 * 16;
    own_ = kHasGate ? line + lane / 4 % 2 * 16 : line;
    const int column = kHasGate ? slab.first_row / 2 + lane % 4 * 8 : slab.first_row + lane % 8 * 8;
    room_ = column < step.outputs ? slab.tokens - own_ : 0;
    stride_ = kAdds ? step.out_stride : stride_of<Config>(step);
    const int64_t row = kAdds ? 0 : job_.first + own_;
    out_ = ptx::opaque(static_cast<T*>(step.out) + row * stride_ + column);
  }

  __device__ __forceinline__ void take(int /*first*/, uint32_t from) {
#pragma unroll
    for (int i = 0; i < Slice::kSheets; ++i) {
      pieces_[i] = ptx::load_shared<uint4>(read_at_ + from + i * Slice::kSheetBytes);
    }
  }

  __device__ __forceinline__ void pass_on(int first) const {
#pragma unroll
    for (int i = 0; i < Slice::kSheets; ++i) {
      const int token = first + i * Slice::kSheetTokens;
      if constexpr (kAdds) {
        ptx::add_bf16(ptx::offset_by(out_, 2 * stride_, job_.token_at[own_ + token]), pieces_[i],
                      policy_, token < room_);
      } else {
        ptx::store_hinted(ptx::offset_by(out_, stride_, 2 * token), pieces_[i], policy_,
                          token < room_);
      }
    }
  }

  __device__ __forceinline__ void end(int first) const { pass_on(first); }

 private:
  const Job<Config>& job_;
  const uint64_t policy_;
  uint32_t read_at_;
  int own_;  // the thread's token in a sheet
  int room_;
  uint32_t stride_;
  T* out_;
  uint4 pieces_[Slice::kSheets];
};

// Rounds the intermediate into records, so that its 16 bits never leave the SM. A thread rounds a
// whole chunk, and a sheet has only 32. So the warps take the sheets in turn, and round together
// once each has one.
template <typename T, typename Config, bool kHasGate>
class RecordSink : public Slices<Config, kHasGate> {
  using Slice = Slices<Config, kHasGate>;
  using Writer = RecordWriter<Config::kDesign.kernel.input, Config::kDesign.layout>;
  static constexpr int kRoundTokens = 4 * Slice::kSheetTokens;

 public:
  using Out = T;

  __device__ RecordSink(const Intermediate& intermediate, const GemmStep& step,
                        const Slab<Config>& slab)
      : intermediate_(intermediate), slab_(slab), outputs_(step.outputs) {}

  __device__ __forceinline__ void take(int first, uint32_t from) {
    if (first % kRoundTokens / Slice::kTokens != slab_.warp / Slice::kSheets) return;
    const uint32_t lane = threadIdx.x;
    const uint32_t line =
        slab_.buffers + from + slab_.warp % Slice::kSheets * Slice::kSheetBytes + lane % 16 * 128;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t at = line + ((lane / 16 * 4 + i) ^ lane % 8) * 16;
      reinterpret_cast<uint4*>(chunk_.pairs)[i] =
          i < 2 || column() + 16 < outputs_ ? ptx::load_shared<uint4>(at) : uint4{};
    }
  }

  __device__ __forceinline__ void pass_on(int first) {
    if ((first + Slice::kTokens) % kRoundTokens == 0) end(first);
  }

  __device__ __forceinline__ void end(uint32_t first) {
    const int token = first / kRoundTokens * kRoundTokens + slab_.warp * Slice::kSheetTokens +
                      threadIdx.x % Slice::kSheetTokens;
    if (token < slab_.tokens && column() < outputs_) {
      const uint32_t row = slab_.job.first + token;
      Writer::template start<kChunkColumns>(intermediate_, row, column(), chunk_);
      if (column() + kChunkColumns >= outputs_) {
        Writer::template pad<kChunkColumns>(intermediate_, row, outputs_);
      }
    }
    __syncwarp();
  }

 private:
  __device__ int column() const {
    return kHasGate ? slab_.first_row / 2 : slab_.first_row + threadIdx.x / 16 * kChunkColumns;
  }

  const Intermediate& intermediate_;
  const Slab<Config> slab_;
  const int outputs_;
  ChunkOf<T> chunk_{};  // If undefined, it would hold its registers through the main loops.
};

}  // namespace anyfp4::core::jobs
