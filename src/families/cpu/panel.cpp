// Each SIMD lane is a weight row, so x is broadcast, a block's scale is one multiply for all its
// columns, and no sum ever crosses lanes. Highway compiles this file once per instruction set.

#include "families/cpu/panel.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "families/cpu/panel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace anyfp4::core::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kStripRows>;
using Words = hn::Repartition<uint32_t, Floats>;
using Bytes = hn::Repartition<uint8_t, Floats>;
using Vector = hn::Vec<Floats>;

// A page ahead, since hardware prefetchers stop at the end of one.
constexpr int kPrefetchBytes = 4096;

// The two bytes of each code as a BF16, which is the upper half of its FP32.
alignas(16) constexpr std::array<uint8_t, 16> kHighBytes = {
    0x00, 0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40, 0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
alignas(16) constexpr std::array<uint8_t, 16> kLowBytes = {
    0x00, 0x00, 0x80, 0xC0, 0x00, 0x40, 0x80, 0xC0, 0x00, 0x00, 0x80, 0xC0, 0x00, 0x40, 0x80, 0xC0};

HWY_INLINE Vector decode_scales(ScaleCode code, const uint8_t* bytes) {
  const auto words = hn::PromoteTo(Words(), hn::LoadU(hn::Rebind<uint8_t, Floats>(), bytes));
  if (code == ScaleCode::kE5M3) {
    const auto raised = hn::Add(hn::ShiftLeft<20>(words), hn::Set(Words(), kE5M3ToTopOfFp32));
    return hn::Mul(hn::BitCast(Floats(), raised), hn::Set(Floats(), kE5M3FromTopOfFp32));
  }
  // Byte 0 is 2^-127, a subnormal, where the shift alone would give zero.
  return hn::BitCast(Floats(), hn::Max(hn::ShiftLeft<23>(words), hn::Set(Words(), 1U << 22)));
}

// On Arm, a vector's constructor leaves it unset, even with braces.
template <size_t kCount>
HWY_INLINE std::array<Vector, kCount> zeros() {
  std::array<Vector, kCount> result{};
#pragma GCC unroll 8
  for (size_t i = 0; i < kCount; ++i) result[i] = hn::Zero(Floats());
  return result;
}

// A multiply-add takes about four cycles, so few tokens need several running sums each.
template <size_t kTokens>
struct BlockSums {
  static constexpr size_t kChains = kTokens == 1 ? 4 : kTokens <= 3 ? 2 : 1;
  std::array<Vector, kTokens * kChains> chains;

  HWY_INLINE void add(Vector weights, const float* const* x, int first_column, int offset) {
#pragma GCC unroll 8
    for (size_t token = 0; token < kTokens; ++token) {
      Vector& sum = chains[token * kChains + offset / 2 % kChains];
      sum = hn::MulAdd(weights, hn::Set(Floats(), (x[token] + first_column)[offset]), sum);
    }
  }

  HWY_INLINE Vector total(size_t token) const {
    Vector sum = chains[token * kChains];
#pragma GCC unroll 4
    for (size_t i = 1; i < kChains; ++i) sum = hn::Add(sum, chains[token * kChains + i]);
    return sum;
  }
};

// Adds a line's eight columns, from `column` on.
template <size_t kTokens>
HWY_INLINE void add_line(const uint8_t* line, const float* const* x, int column,
                         BlockSums<kTokens>& sums) {
  const auto add_pair = [&](hn::Vec<Bytes> two_bf16, int offset) HWY_ATTR {
    const auto words = hn::BitCast(Words(), two_bf16);
    sums.add(hn::BitCast(Floats(), hn::ShiftLeft<16>(words)), x, column, offset);
    sums.add(hn::BitCast(Floats(), hn::And(words, hn::Set(Words(), 0xFFFF0000))), x, column,
             offset + 2);
  };
  const auto bytes = hn::LoadU(Bytes(), line);
#pragma GCC unroll 2
  for (int odd = 0; odd < 2; ++odd) {
    const auto codes = odd == 0 ? hn::And(bytes, hn::Set(Bytes(), 15)) : hn::ShiftRight<4>(bytes);
    const auto low = hn::TableLookupBytes(hn::LoadDup128(Bytes(), kLowBytes.data()), codes);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(Bytes(), kHighBytes.data()), codes);
    add_pair(hn::InterleaveLower(Bytes(), low, high), odd);
    add_pair(hn::InterleaveUpper(Bytes(), low, high), odd + 4);
  }
}

template <size_t kTokens>
void multiply_tokens(const Packed& weights, int expert, int first_row, int inputs,
                     const float* const* x, StripSums* out) {
  const Geometry geometry = weights.geometry;
  const uint8_t* base = weights.expert_data(expert);
  for (int row = 0; row < kStripRows; row += static_cast<int>(hn::Lanes(Floats()))) {
    const uint8_t* line = base + PanelLayout::byte_offset(geometry, first_row + row, 0);
    const uint8_t* scales = base + PanelLayout::scale_offset(geometry, first_row + row, 0);
    auto totals = zeros<kTokens>();
    for (int first = 0; first < inputs; first += geometry.block, scales += kStripRows) {
      BlockSums<kTokens> sums{zeros<kTokens * BlockSums<kTokens>::kChains>()};
      for (int column = first; column < first + geometry.block; column += 16) {
        __builtin_prefetch(line + kPrefetchBytes);
        __builtin_prefetch(line + kPrefetchBytes + PanelLayout::kLineBytes);
        add_line(line, x, column, sums);
        add_line(line + PanelLayout::kLineBytes, x, column + 8, sums);
        line += ptrdiff_t{2} * PanelLayout::kLineBytes;
      }
      const Vector scale = decode_scales(weights.scale_code, scales);
#pragma GCC unroll 8
      for (size_t token = 0; token < kTokens; ++token) {
        totals[token] = hn::MulAdd(sums.total(token), scale, totals[token]);
      }
    }
    for (size_t token = 0; token < kTokens; ++token) {
      hn::StoreU(totals[token], Floats(), &out[token][row]);
    }
  }
}

void multiply_any(const Packed& weights, int expert, int first_row, int inputs,
                  std::span<const float* const> x, StripSums* sums) {
  constexpr std::array kByTokens = {multiply_tokens<1>, multiply_tokens<2>, multiply_tokens<3>,
                                    multiply_tokens<4>, multiply_tokens<5>, multiply_tokens<6>};
  for (size_t first = 0; first < x.size(); first += kMostTokens) {
    const size_t tokens = std::min<size_t>(kMostTokens, x.size() - first);
    kByTokens[tokens - 1](weights, expert, first_row, inputs, &x[first], sums + first);
  }
}

}  // namespace anyfp4::core::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace anyfp4::core::cpu {
namespace {

// Highway's own dispatch is all that would need its compiled library.
std::vector<MultiplyStrip> supported_kernels() {
  std::vector<MultiplyStrip> kernels;
#if HWY_ARCH_X86
  const auto add = [&](MultiplyStrip kernel, bool supported) {
    if (kernel != nullptr && supported) kernels.push_back(kernel);
  };
  // NOLINTBEGIN(readability-implicit-bool-conversion): GCC's are ints.
  add(HWY_CHOOSE_AVX3(multiply_any), __builtin_cpu_supports("avx512bw") &&
                                         __builtin_cpu_supports("avx512dq") &&
                                         __builtin_cpu_supports("avx512vl"));
  add(HWY_CHOOSE_AVX2(multiply_any), __builtin_cpu_supports("avx2") &&
                                         __builtin_cpu_supports("fma") &&
                                         __builtin_cpu_supports("bmi2"));
  add(HWY_CHOOSE_SSE4(multiply_any), __builtin_cpu_supports("sse4.2"));
  // NOLINTEND(readability-implicit-bool-conversion)
#endif
  kernels.push_back(HWY_STATIC_DISPATCH(multiply_any));
  return kernels;
}

}  // namespace

const std::vector<MultiplyStrip>& strip_kernels() {
  static const std::vector<MultiplyStrip> kernels = supported_kernels();
  return kernels;
}

}  // namespace anyfp4::core::cpu
#endif
