// The twin of SM120's MMA, and the order of Blackwell's scales, against CuTe on the CPU.

#include "cuda/twin.h"

#include <gmock/gmock.h>

#include <functional>
#include <random>

#include "cute_layouts.h"
#include "format/names.h"
#include "pack/layout.h"

namespace anyfp4::core {
namespace {

using twin::Fragments;
using Warp = std::array<Fragments, 32>;
using Fault = std::function<void(Warp&)>;

// Random matrices, with CuTe's numbering of their elements. Their products sum exactly in FP64.
class Matrices {
 public:
  Matrices(InputFormat input, std::mt19937& engine)
      : input_(input), columns_(256 / bits_of(input)) {
    const bool nvfp4 = input == InputFormat::kNvfp4;
    for (uint32_t& code : a_) code = engine() % 16;
    for (uint32_t& code : b_) code = is_fp8() ? engine() % 0x7F | (engine() & 0x80) : engine() % 16;
    for (auto* scales : {&a_scales_, &b_scales_}) {
      for (uint32_t& byte : *scales) byte = nvfp4 ? engine() % 0x50 : 125 + engine() % 5;
    }
  }

  Warp fragments() const {
    Warp warp{};
    const int bits = bits_of(input_);
    const int elements = 32 / bits;
    for (int lane = 0; lane < 32; ++lane) {
      const auto at = [&](MmaOperand operand, int i) {
        return cute_element(input_, operand, lane, i);
      };
      Fragments& own = warp[lane];
      for (int i = 0; i < 4 * elements; ++i) {
        // CuTe's layouts don't say where in a byte a code lies. This is the shift of its main loop.
        const uint32_t code = a_[at(MmaOperand::kA, i)] << (is_fp8() ? 2 : 0);
        own[twin::kA + i / elements] |= code << i % elements * bits;
      }
      for (int i = 0; i < 2 * elements; ++i) {
        own[twin::kB + i / elements] |= b_[at(MmaOperand::kB, i)] << i % elements * bits;
      }
      for (int byte = 0; byte < columns_ / block_of(input_); ++byte) {
        const int a = at(MmaOperand::kAScales, byte * block_of(input_));
        const int b = at(MmaOperand::kBScales, byte * block_of(input_));
        own[twin::kAScales] |= a_scales_[scale_index(a % 16, a / 16)] << 8 * byte;
        own[twin::kBScales] |= b_scales_[scale_index(b % 8, b / 8)] << 8 * byte;
      }
    }
    return warp;
  }

  float product(int row, int token, double start) const {
    for (int k = 0; k < columns_; ++k) {
      const uint32_t b = b_[token + 8 * k];
      start += double{e2m1_value(a_[row + 16 * k])} * (is_fp8() ? e4m3_value(b) : e2m1_value(b)) *
               scale_value(weight_format(input_), a_scales_[scale_index(row, k)]) *
               scale_value(weight_format(input_), b_scales_[scale_index(token, k)]);
    }
    return static_cast<float>(start);
  }

 private:
  bool is_fp8() const { return input_ == InputFormat::kMxfp8; }
  int scale_index(int row, int column) const { return 4 * row + column / block_of(input_); }

  InputFormat input_;
  int columns_;
  std::array<uint32_t, 1024> a_{};
  std::array<uint32_t, 512> b_{};
  std::array<uint32_t, 64> a_scales_{};
  std::array<uint32_t, 64> b_scales_{};
};

// Of 50 x 128 sums.
int wrong_sums(InputFormat input, const Fault& plant, twin::ScaleLanes lanes = {}) {
  std::mt19937 engine(5);  // NOLINT(bugprone-random-generator-seed,cert-msc*)
  int wrong = 0;
  for (int round = 0; round < 50; ++round) {
    const Matrices matrices(input, engine);
    Warp warp = matrices.fragments();
    plant(warp);
    for (int lane = 0; lane < 32; ++lane) {
      const auto read = [&](int fragment, int from) { return warp.at(from).at(fragment); };
      const std::array<float, 4> sums = visit_block_scaled(input, [&]<InputFormat kInput>() {
        return twin::twin_mma<kInput>({0, 1, 2, 3}, lane, read, lanes);
      });
      for (int r = 0; r < 4; ++r) {
        const int element = cute_element(input, MmaOperand::kSums, lane, r);
        wrong += sums[r] != matrices.product(element % 16, element / 16, r) ? 1 : 0;
      }
    }
  }
  return wrong;
}

Fault in_each_lane(const std::function<void(Fragments&)>& change) {
  return [change](Warp& warp) { std::for_each(warp.begin(), warp.end(), change); };
}

class TwinTest : public testing::TestWithParam<InputFormat> {};

INSTANTIATE_TEST_SUITE_P(Of, TwinTest,
                         testing::Values(InputFormat::kNvfp4, InputFormat::kMxfp4,
                                         InputFormat::kMxfp8),
                         [](const auto& test) { return name_of(test.param); });

TEST_P(TwinTest, DecodesEveryCodeAndScaleAsTheReferenceDoes) {
  using testing::NanSensitiveDoubleEq;
  const Format format = weight_format(GetParam());
  visit_block_scaled(GetParam(), [&]<InputFormat kInput>() {
    using Values = twin::Decoded<kInput>;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      const uint32_t word = byte << 8 | 0xFFFF00FF;
      const float input = Values::kFp8 ? e4m3_value(byte) : e2m1_value(byte & 15);
      const float scale = is_legal_scale(format, byte) ? scale_value(format, byte) : NAN;
      EXPECT_THAT(double{Values::input(word, Values::kElements / 4)}, NanSensitiveDoubleEq(input))
          << byte;
      EXPECT_THAT(Values::scale(word, 1), NanSensitiveDoubleEq(scale)) << byte;
    }
  });
}

TEST_P(TwinTest, EqualsAProductInCuTesLayouts) {
  EXPECT_EQ(wrong_sums(GetParam(), [](Warp&) {}), 0);
}

// CuTe uses only the first, so this much is from the PTX manual.
TEST_P(TwinTest, TakesScalesFromTheLanesThatAreNamed) {
  for (int named = 0; named < 4; ++named) {
    const auto clear_others = [&](Warp& warp) {
      for (int lane = 0; lane < 32; ++lane) {
        if (lane % 4 != named) warp[lane][twin::kBScales] = 0;
        if (lane / 2 % 2 != named % 2) warp[lane][twin::kAScales] = 0;
      }
    };
    EXPECT_EQ(wrong_sums(GetParam(), clear_others, {named % 2, named}), 0);
    EXPECT_GT(wrong_sums(GetParam(), clear_others, {named % 2, named ^ 1}), 1600);
    EXPECT_GT(wrong_sums(GetParam(), clear_others, {1 - named % 2, named}), 1600);
  }
}

TEST_P(TwinTest, PlantedFaultsAreCaught) {
  const int bits = bits_of(GetParam());
  const std::vector<std::pair<const char*, Fault>> faults = {
      {"the order of A's registers",
       in_each_lane([](Fragments& own) { std::swap(own[1], own[2]); })},
      {"the order of B's registers",
       in_each_lane([](Fragments& own) { std::swap(own[4], own[5]); })},
      {"the order of B's elements",
       in_each_lane([&](Fragments& own) { own[twin::kB] = std::rotl(own[twin::kB], bits); })},
      {"the place of A's codes", in_each_lane([](Fragments& own) { own[twin::kA] >>= 2; })},
      {"the byte of a scale", in_each_lane([](Fragments& own) {
         own[twin::kBScales] = std::rotr(own[twin::kBScales], 8);
       })},
      {"the lane of A's scales",
       [](Warp& warp) {
         for (int lane = 0; lane < 32; lane += 4) {
           std::swap(warp[lane + 1][twin::kAScales], warp[lane + 2][twin::kAScales]);
         }
       }},
      {"the lane of B's scales", [](Warp& warp) {
         for (int lane = 0; lane < 32; lane += 8) {
           std::swap(warp[lane][twin::kBScales], warp[lane + 4][twin::kBScales]);
         }
       }}};
  for (const auto& [name, fault] : faults) EXPECT_GT(wrong_sums(GetParam(), fault), 1600) << name;
}

TEST_P(TwinTest, ScalesLieWhereCutlassLooksForThem) {
  constexpr int kRows = 300;
  constexpr int kColumns = 384;
  const int block = block_of(GetParam());
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns; ++column) {
      ASSERT_EQ(BlackwellLayout::swizzle(kColumns / block, row, column / block),
                cute_scale_offset(GetParam(), kRows, kColumns, row, column));
    }
  }
}

}  // namespace
}  // namespace anyfp4::core
