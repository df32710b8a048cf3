// A warp's results go out a *patch* at a time: 32 tokens of 32 outputs, or of 16 after a gate. A
// sink's store() takes a patch, and how many tokens that is from the sink's corner.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"

namespace anyfp4::core::sm120_tiled {

constexpr int kPatchTokens = 32;

// One stmatrix transposes 32 *pieces*, each eight outputs of a token, into a *sheet*.
constexpr int kSheetBytes = 32 * 16;

// The warps' room for them. In MX each has two, for record_sink.cuh.
template <int kBlock>
class Sheets {
 public:
  static constexpr int kBytes = kBlock / 16 * kSheetBytes;  // of a warp

  // Unless it is opaque, the lanes' places are held in registers through the main loops.
  __device__ Sheets(uint32_t all, int warp) : own_(ptx::opaque(all + warp * kBytes)), warp_(warp) {}

  __device__ uint32_t own() const { return own_; }
  __device__ int warp() const { return warp_; }

 private:
  uint32_t own_;
  int warp_;
};

template <int kCount>
struct Patch {
  static constexpr int kPieces = kCount;  // to a token, and so its sheets too
  static constexpr int kSheetTokens = kPatchTokens / kPieces;

  // Of a piece in its sheet.
  __device__ static uint32_t number(uint32_t token, uint32_t piece) {
    return (token / 8 * kPieces + piece) * 8 + token % 8;
  }

  // A lane names the place `to` of the piece with its own number.
  template <typename Out>
  __device__ __forceinline__ void write_sheet(int sheet, uint32_t to) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& pair = values[(4 * sheet + i) / kPieces][i % kPieces];
      pairs[i] = ptx::round_pair<Out>(pair[0], pair[1]);
    }
    ptx::store_transposed(to, pairs);
  }

  // Each takes the same place, and read(sheet) must read it at once. That costs no wait, since a
  // warp's accesses to shared memory keep their order.
  template <typename Out, typename Reader>
  __device__ __forceinline__ void for_each_sheet(uint32_t to, Reader read) const {
#pragma unroll
    for (int sheet = 0; sheet < kPieces; ++sheet) {
      __syncwarp();
      write_sheet<Out>(sheet, to);
      __syncwarp();
      read(sheet);
    }
  }

  float values[4][kPieces][2];  // [eight tokens][piece][token], as mma.sync has them
};

// Where some of a warp's results start.
struct Corner {
  int token;   // among the job's
  int tokens;  // that the warp has from there on
  int column;
};

}  // namespace anyfp4::core::sm120_tiled
