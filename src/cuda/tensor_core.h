// What tcgen05's instructions take, and their twin in plain arithmetic. The tests check both
// against CuTe on the CPU.
//
// *Tensor memory* has 128 lanes of 512 words, and each warp of a warpgroup can reach 32 of the
// lanes. An MMA multiplies 128 rows of weights there by 32 bytes of each token's x in shared
// memory:
//   weights  row r is 8 columns of lane r, the first element lowest
//   sums     row r and token n are at lane r and column n
//   scales   each row or token has a word in each warp's lanes; see scale_cell()
#pragma once

#include <array>

#include "cuda/twin.h"

namespace anyfp4::core::tensor_core {

constexpr int kLanes = 128;
constexpr int kColumns = 512;
constexpr int kWeightColumns = 8;
constexpr int kScaleColumns = 4;  // for up to 128 rows or tokens

constexpr uint32_t address_of(int lane, int column) { return lane << 16 | column; }

constexpr uint32_t scale_cell(int index, int warp) {
  return address_of(32 * warp + index % 32, index / 32);
}

// Both operands have x's format. So beside MXFP8, the weights are widened to FP8.
constexpr uint32_t instruction_for(InputFormat input, Dtype dtype, int tokens) {
  const auto both = [](uint32_t type) { return type << 7 | type << 10; };
  const uint32_t shape = tokens / 8 << 17 | kLanes / 16 << 24;
  constexpr uint32_t kFp32Sums = 1 << 4;
  constexpr uint32_t kE8M0Scales = 1 << 23;
  if (input == InputFormat::k16Bit) return shape | kFp32Sums | both(dtype == Dtype::kBf16 ? 1 : 0);
  return shape | both(input == InputFormat::kMxfp8 ? 0 : 1) |
         (input == InputFormat::kNvfp4 ? 0 : kE8M0Scales);
}

constexpr int tokens_of(uint32_t instruction) {
  return static_cast<int>(instruction >> 17 & 63) * 8;
}

// As for wgmma, x is swizzled rows of 128 bytes, and its place counts pieces of 16.
constexpr uint64_t describe_input(uint32_t pieces) {
  constexpr uint64_t kSwizzle128 = uint64_t{2} << 61;
  constexpr uint64_t kVersion = uint64_t{1} << 46;
  constexpr uint64_t kEightRowsApart = uint64_t{1024 / 16} << 32;
  constexpr uint64_t kPiecesApart = uint64_t{1} << 16;
  return kSwizzle128 | kVersion | kEightRowsApart | kPiecesApart | pieces;
}

// Where a thread's registers go in a strip of 16 lanes. They are laid out as for mma.sync: four
// for each MMA's weights, and four for each eight tokens' sums.
constexpr uint32_t stored_cell(int thread, int index) {
  return address_of(thread / 4 + index % 2 * 8, index / 2 * 4 + thread % 4);
}

constexpr uint32_t loaded_cell(int thread, int index) {
  return address_of(thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2);
}

// One row's or one token's part in an MMA.
struct Operand {
  std::array<uint32_t, kWeightColumns> words;
  uint32_t scales;
};

// `value(word, i)` is a word's i-th element.
template <InputFormat kInput, typename Value>
ANYFP4_HOST_DEVICE float twin_dot(float sum, const Operand& a, const Operand& b, Value value) {
  constexpr int kElements = 32 / bits_of(kInput);
  constexpr int kWords = is_block_scaled(kInput) ? block_of(kInput) / kElements : kWeightColumns;
  // Beside weights of four bits, a float holds the sum of a word of narrow elements exactly.
  using Exact = std::conditional_t<is_block_scaled(kInput), float, double>;
  const auto scale = [](uint32_t word, int block) {
    return is_block_scaled(kInput) ? twin::Decoded<kInput>::scale(word, block) : 1;
  };
  double total = sum;
  for (int first = 0; first < kWeightColumns; first += kWords) {
    double block = 0;
    for (int word = first; word < first + kWords; ++word) {
      Exact exact = 0;
      for (int i = 0; i < kElements; ++i) {
        exact += Exact{value(a.words[word], i)} * value(b.words[word], i);
      }
      block += exact;
    }
    total += block * scale(a.scales, first / kWords) * scale(b.scales, first / kWords);
  }
  return static_cast<float>(total);
}

}  // namespace anyfp4::core::tensor_core
