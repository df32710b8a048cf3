// Rounds the intermediate into records, so that its 16 bits never leave the SM.
//
// A thread rounds all of one token's outputs in a patch. But a gate leaves a warp only half of an
// MX block. Two neighbours then each take 16 tokens of both their patches, and round after every
// second.
#pragma once

#include "cuda/jobs/records.cuh"
#include "families/sm120_tiled/patch.cuh"

namespace anyfp4::core::sm120_tiled {

template <typename Out, InputFormat kInput, int kPieces>
class RecordSink {
  using Own = Patch<kPieces>;
  using Room = Sheets<block_of(kInput)>;
  using Writer = jobs::RecordWriter<kInput, Layout::kTiled>;
  static constexpr int kColumns = std::max(8 * kPieces, block_of(kInput));  // of a thread
  static constexpr bool kInPairs = kColumns > 8 * kPieces;
  static constexpr int kRoundTokens = kInPairs ? 2 * kPatchTokens : kPatchTokens;

 public:
  template <typename Job>
  __device__ RecordSink(const GemmStep& step, const Job& job, Corner corner, Room sheets,
                        const jobs::Intermediate& intermediate)
      : intermediate_(intermediate),
        sheets_(sheets),
        column_(corner.column & -kColumns),
        outputs_(step.outputs),
        all_tokens_(corner.tokens) {
    const int lane = threadIdx.x;
    const int token = kInPairs ? lane / 16 * kPatchTokens + side() * 16 + lane % 16 : lane;
    row_ = job.first + corner.token + token;
    tokens_ = column_ < outputs_ ? corner.tokens - token : 0;
  }

  __device__ __forceinline__ void store(const Own& patch, int token) {
    const uint32_t lane = threadIdx.x;
    const uint32_t to = sheets_.own() + 16 * lane;
    // All lanes read the first sheet, or the chunk would be undefined in some, and hold its
    // registers.
    if constexpr (kInPairs) {
      __syncwarp();
      patch.template write_sheet<Out>(0, to);
      patch.template write_sheet<Out>(1, to + kSheetBytes);
      sync_pair();
      if (token % kRoundTokens == 0 || lane >= 16) {
        const uint32_t left = sheets_.own() - side() * (Room::kBytes - kSheetBytes);
        read_pieces(left, 0);
        read_pieces(left + Room::kBytes, kPieces);
      }
      sync_pair();  // The other warp may now write again.
    } else {
      patch.template for_each_sheet<Out>(to, [&](int sheet) {
        if (sheet == 0 || lane / Own::kSheetTokens == sheet) read_pieces(sheets_.own(), 0);
      });
    }
    if ((token + kPatchTokens) % kRoundTokens == 0) round(token / kRoundTokens * kRoundTokens);
  }

  // Whoever has the rows' last columns also fills their last records.
  __device__ __forceinline__ void end() const {
    const uint32_t last = all_tokens_ - 1;
    if (kInPairs && last % kRoundTokens < kPatchTokens) round(last / kRoundTokens * kRoundTokens);
    if (column_ + kColumns < outputs_) return;
#pragma unroll 1
    for (int token = 0; token < tokens_; token += kRoundTokens) {
      Writer::template pad<kColumns>(intermediate_, row_ + token, outputs_);
    }
    __syncwarp();
  }

 private:
  __device__ int side() const { return sheets_.warp() & 1; }

  __device__ void sync_pair() const {
    ptx::sync_at(jobs::kFirstFreeBarrier + (sheets_.warp() >> 1), 64);
  }

  __device__ __forceinline__ void read_pieces(uint32_t sheet, int first) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      reinterpret_cast<uint4*>(chunk_.pairs)[first + i] =
          ptx::load_shared<uint4>(sheet + 16 * Own::number(threadIdx.x % Own::kSheetTokens, i));
    }
  }

  __device__ __forceinline__ void round(int token) const {
    Writer::template start<kColumns>(intermediate_, row_ + token, column_, chunk_, token < tokens_);
  }

  const jobs::Intermediate& intermediate_;
  const Room sheets_;
  const int column_;
  const int outputs_;
  const int all_tokens_;
  uint32_t row_;  // of the thread's first token
  int tokens_;    // from that on
  ChunkOf<Out> chunk_;
};

}  // namespace anyfp4::core::sm120_tiled
