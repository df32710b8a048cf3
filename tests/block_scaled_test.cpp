// Block-scaled activations: how they are rounded, and the edges of Blackwell's kernels.

#include "format/block_scaled.h"

#include "device_test.h"
#include "families/sm100/workspace.h"
#include "pack/block_order.h"

namespace anyfp4::core {
namespace {

TEST(Fp4, RoundingIsToNearestEvenAndSaturates) {
  for (const auto& [value, rounded] : {std::pair{0.25F, 0.0F},
                                       {0.26F, 0.5F},
                                       {0.75F, 1.0F},
                                       {1.25F, 1.0F},
                                       {1.75F, 2.0F},
                                       {2.5F, 2.0F},
                                       {2.51F, 3.0F},
                                       {3.5F, 4.0F},
                                       {5.0F, 4.0F},
                                       {5.01F, 6.0F},
                                       {INFINITY, 6.0F}}) {
    EXPECT_EQ(round_to_fp4(value), rounded);
    EXPECT_EQ(round_to_fp4(-value), -rounded);
  }
  // The twin of the instruction, on every BF16 value.
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const float value = bf16_value(bits);
    ASSERT_EQ(e2m1_value(e2m1_code(value)), std::isnan(value) ? 6 : round_to_fp4(value)) << value;
  }
}

TEST(Fp4, AnMxScaleIsTheLeastPowerOfTwoThatClipsNothing) {
  EXPECT_EQ(mx_block_scale(InputFormat::kMxfp4, 6), 1);
  EXPECT_EQ(mx_block_scale(InputFormat::kMxfp4, std::nextafter(6.0F, 7.0F)), 2);
  EXPECT_EQ(mx_block_scale(InputFormat::kMxfp4, 0x1.FEp127F), 0x1p126F);
  EXPECT_EQ(mx_block_scale(InputFormat::kMxfp4, 0), 0x1p-126F);
  EXPECT_EQ(mx_block_scale(InputFormat::kMxfp8, 448), 1);
}

TEST(Fp4, GroupsHaveRoomForTheirScales) {
  for (int first = 0; first < 300; ++first) {
    for (int count = 1; count < 300; ++count) {
      ASSERT_LE(first_scale_row(3, first) + round_up(count, 128),
                first_scale_row(4, first + count));
    }
  }
}

TEST_P(DeviceTest, BlockScaledInputsWorkedOutByHand) {
  // Two blocks of 16, or one of 32. The first five values are those of interest.
  const auto quantized = [&](InputFormat input, float static_scale, std::vector<float> x) {
    const bool nvfp4 = input == InputFormat::kNvfp4;
    LayerSpec spec{.parts = {made_of(
                       sized(kFormats[nvfp4 ? 0 : 2], 5, 32),
                       [](int64_t row, int64_t k) { return k == (row < 4 ? row : 16) ? 2 : 0; },
                       [&](auto...) { return nvfp4 ? 0x38 : 127; })}};
    spec.parts[0].experts[0].input_scale = static_scale;
    x.insert(x.begin() + 4, 12, 0);
    const Inputs inputs = repeat(spec, {.x = x}, 1, Dtype::kBf16);
    expect_reference(spec, inputs);
    return Reference(spec, inputs).at({input}).value;
  };
  using Values = std::vector<double>;
  // The scale is 2, and 5 is a tie.
  EXPECT_EQ(quantized(InputFormat::kMxfp4, 0, {7, 5, -2.75, 0.5, 1.25}), (Values{8, 4, -3, 0, 1}));
  EXPECT_EQ(quantized(InputFormat::kMxfp8, 0, {7, 5, -2.75, 0.5, 1.0625}),
            (Values{7, 5, -2.75, 0.5, 1}));
  // 7 / 6 rounds to 1.125 in E4M3, and 1.25 / 6 to 0.203125.
  EXPECT_EQ(quantized(InputFormat::kNvfp4, 0, {7, 5, -2.75, 0.5, 1.25}),
            (Values{6.75, 4.5, -2.25, 0.5625, 1.21875}));
  // 7 / 6 / 0.375 rounds to 3.0, and 1.25 / 6 / 0.375 to 0.5625.
  EXPECT_EQ(quantized(InputFormat::kNvfp4, 0.375, {7, 5, -2.75, 0.5, 1.25}),
            (Values{6.75, 4.5, -2.25, 0.5625, 1.265625}));
  // Only its mantissa counts, so it neither clips nor leaves the block scales subnormal.
  for (const float unsafe : {0.375F / 256, 384.0F}) {
    EXPECT_EQ(quantized(InputFormat::kNvfp4, unsafe, {7, 5, -2.75, 0.5, 1.25})[4], 1.265625);
  }
}

// Each output is one input, so a code or scale in the wrong place shows. The blocks' magnitudes lie
// up to 2^24 apart, which takes NVFP4's scales through their subnormals to zero.
TEST_P(DeviceTest, EveryInputKeepsItsPlaceAndItsBlocksScale) {
  constexpr int kSize = 416;
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    const LayerSpec spec{
        .parts = {made_of(
            sized(format, kSize, kSize), [](int64_t row, int64_t k) { return row == k ? 2 : 0; },
            [&](auto...) { return format.block == 16 ? 0x38 : 127; })}};
    Inputs inputs = random_inputs(random(), spec, 131, 1, Dtype::kBf16);
    for (size_t i = 0; i < inputs.x.size(); ++i) {
      inputs.x[i] = std::ldexp(inputs.x[i], -static_cast<int>(i / format.block * 7 % 25));
    }
    expect_reference(spec, inputs);
  }
}

// Longer than the threads of a quantizing block take at once.
TEST_P(DeviceTest, RowsOfSeveralPasses) {
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    const LayerSpec spec = random().linear(sized(format, 8, 2 * 16384 + format.block));
    expect_reference(spec, random_inputs(random(), spec, 3, 1, Dtype::kBf16));
  }
}

// Their groups of scales start and end on either side of a multiple of 128 rows.
TEST_P(DeviceTest, ExpertsAroundAGroupOfScales) {
  std::vector<int64_t> ids;
  const std::array counts = {127, 1, 0, 128, 129, 2, 257, 0, 124};
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    ids.insert(ids.end(), counts[expert], static_cast<int64_t>(expert));
  }
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    const LayerSpec spec =
        random().moe(sized(format, 160, 160), counts.size(), ActivationKind::kSwiglu, true);
    Inputs inputs = random_inputs(random(), spec, std::ssize(ids), 1, Dtype::kBf16);
    inputs.ids = ids;
    expect_reference(spec, inputs);
  }
}

// Thor's L2 holds 1024 such tokens in FP4, so the grouped GEMM gets them in several groups.
TEST_P(DeviceTest, MoreTokensThanAGroupTakes) {
  if (!backend().device().has_tcgen05()) GTEST_SKIP() << "needs SM100, SM110 or a twin of one";
  const WeightShape shape = sized(kFormats[2], 32, 32768);
  for (const LayerSpec& spec :
       {random().linear(shape), random().moe(shape, 1, ActivationKind::kRelu2)}) {
    expect_reference(spec, random_inputs(random(), spec, 1100, 1, Dtype::kBf16), 24);
  }
}

TEST(GroupedGemm, KeepsEachGroupWithinL2AndHasRoomForAll) {
  const Device thor = describe_gpu(110);
  const Problem mixtral{.first = sized(kFormats[2], 28672, 4096),
                        .down = sized(kFormats[2], 4096, 14336),
                        .experts = 8,
                        .tokens = 8192,
                        .top_k = 2};
  const sm100::GroupedWorkspace layout(mixtral, thor);
  for (const auto& [format, expected] :
       {std::pair{InputFormat::kMxfp4, 2304}, {InputFormat::kMxfp8, 1152}}) {
    const int tokens = sm100::most_group_tokens(mixtral, format, thor);
    EXPECT_EQ(tokens, expected);
    EXPECT_GE(layout.scale_rows - layout.descriptors,
              sm100::grouped_scratch_bytes(most_tiles(mixtral, tokens, true), thor.sm_count));
  }
  const Problem wide{.first = sized(kFormats[2], 128, 1 << 20), .tokens = 8192};
  EXPECT_EQ(sm100::most_group_tokens(wide, InputFormat::kMxfp8, thor), 128);
}

// A grouped GEMM writes the first itself. The others pass through the workspace, in pieces.
TEST_P(DeviceTest, OutputsThatTheCopyEngineCanAndCannotReach) {
  for (const auto& [rows, dtype] :
       {std::pair{24, Dtype::kBf16}, {24, Dtype::kFp16}, {21, Dtype::kBf16}}) {
    const LayerSpec spec = random().linear(sized(kFormats[2], rows, 64), true);
    expect_reference(spec, random_inputs(random(), spec, sm100::kMostStagedTokens + 70, 1, dtype));
  }
}

}  // namespace
}  // namespace anyfp4::core
