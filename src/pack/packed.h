// The packed weights of one GEMM: W = code x stored scale x row scale.
#pragma once

#include <bit>
#include <cstdint>

#include "format/numbers.h"
#include "pack/layout.h"

namespace anyfp4::core {

// How a block's scale is stored. No choice changes a weight. The last two are shifted, by a power
// of two that the row scale makes up for, so that every row's largest has the same exponent.
enum class ScaleCode {
  // NVFP4, as given.
  kE4M3,
  // NVFP4, with the unused sign bit spent on a fifth exponent bit. No subnormals remain, so a shift
  // and an addition turn the byte into a BF16 or FP16.
  kE5M3,
  // MXFP4.
  kE8M0,
};

constexpr ScaleCode scale_code(Format format, Layout layout) {
  if (format == Format::kMxfp4) return ScaleCode::kE8M0;
  return layout == Layout::kBlackwell ? ScaleCode::kE4M3 : ScaleCode::kE5M3;
}

// The exponent field of that largest scale: it lies between 256 and 480, or is 1.
constexpr int top_exponent(ScaleCode code) { return code == ScaleCode::kE5M3 ? 29 : 127; }

// What sums of weights that were decoded to 16 bits must be multiplied by, in BF16 and FP16 alike.
constexpr float sums_factor(ScaleCode code) { return code == ScaleCode::kE8M0 ? 0x1p-1F : 0x1p7F; }

constexpr uint32_t kE5M3Bias = 21;
constexpr uint32_t kE5M3OverE4M3 = (kE5M3Bias - 7) << 3;  // of the bytes of one normal number

// Decoders add to the exponent until 29 becomes their format's largest. An exponent of 31 then
// carries into the sign and leaves zeros behind, so this byte is a scale of zero at no cost.
constexpr uint32_t kE5M3Zero = 31 << 3;
constexpr uint32_t kE5M3ToTopOfFp32 = (254U - 29) << 23;
constexpr float kE5M3FromTopOfFp32 = 0x1p-119F;

ANYFP4_HOST_DEVICE inline float stored_scale_value(ScaleCode code, uint32_t byte) {
  if (code == ScaleCode::kE5M3) {
    return std::bit_cast<float>((byte << 20) + kE5M3ToTopOfFp32) * kE5M3FromTopOfFp32;
  }
  return scale_value(code == ScaleCode::kE8M0 ? Format::kMxfp4 : Format::kNvfp4, byte);
}

// A layer's *scale span* is the most by which the exponents of a row's shifted scales differ.
// This value stands for a row whose scales had to be left as they were.
constexpr int kUnboundedSpan = 255;

// The widest span whose weights the 16-bit kernels hold. FP16's subnormals end 24 binades down.
// BF16 reaches further, but its products must also stay clear of FP32's subnormals, as must those
// of the block-scaled MMAs.
constexpr int kWidestFp16Span = 24;
constexpr int kWidestBf16Span = 64;
// Up to here MXFP4 weights are normal FP8 numbers, and NVFP4's lose at most one more bit.
constexpr int kWidestFp8Span = 11;

struct Packed {
  uint8_t* data = nullptr;      // [experts, expert_bytes]
  float* row_scales = nullptr;  // [experts, geometry.rows]
  float* bias = nullptr;        // [experts, geometry.rows], or null
  Geometry geometry;
  int64_t expert_bytes = 0;  // geometry.bytes(), whose division is slow on a GPU
  Layout layout = Layout::kTiled;
  ScaleCode scale_code = ScaleCode::kE5M3;

  // The Blackwell layout can also be a caller's arrays, read in place. Its scales are then apart
  // from its codes, and all of an expert's rows have one scale.
  const uint8_t* scales = nullptr;
  int64_t expert_scale_bytes = 0;
  const float* expert_scales = nullptr;  // [experts], instead of row_scales
  int gate_run = 0;                      // for up_then_gate_row(), if it isn't 0

  constexpr uint8_t* expert_data(int expert) const { return data + expert * expert_bytes; }
  constexpr const uint8_t* expert_block_scales(int expert) const {
    return scales + expert * expert_scale_bytes;
  }
  constexpr int64_t row_index(int expert, int row) const {
    return int64_t{expert} * geometry.rows + row;
  }

  // Kernels number rows as gated_row() does, and ask here where one lies.
  template <typename L>
  constexpr int stored_row(int row) const {
    return L::kLayout == Layout::kBlackwell && gate_run != 0 ? up_then_gate_row(row, gate_run)
                                                             : row;
  }

  template <typename L>
  constexpr const float* row_scale(int expert, int row) const {
    return has_expert_scales<L>() ? expert_scales + expert : row_scales + row_index(expert, row);
  }

  template <typename L>
  constexpr bool has_expert_scales() const {
    return L::kLayout == Layout::kBlackwell && expert_scales != nullptr;
  }

  // Of a stored row. `g` is the geometry, with a block that the compiler knows.
  template <typename L>
  constexpr const uint8_t* block_scale(Geometry g, int expert, int row, int index) const {
    if constexpr (L::kLayout == Layout::kBlackwell) {
      return expert_block_scales(expert) + L::swizzle(g.columns / g.block, row, index);
    } else {
      return expert_data(expert) + L::scale_offset(g, row, index);
    }
  }
};

}  // namespace anyfp4::core
