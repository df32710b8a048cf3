// The persistent kernels of Blackwell: their order of x, their scales, and the ways in which they
// cut a layer.

#include <gmock/gmock.h>

#include <set>

#include "device_test.h"
#include "pack/record_order.h"
#include "plan/explain.h"

namespace anyfp4::core {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::array kInputs = {InputFormat::kMxfp8, InputFormat::kNvfp4, InputFormat::kMxfp4};

bool splits_k(const Kernel& kernel) {
  return is_persistent_on_blackwell(kernel) && traits_of(kernel).serves == Serves::kAllLayers;
}

TEST(Records, EachColumnHasOnePlaceInItsOwnBlock) {
  for (const Layout layout : {Layout::kTiled, Layout::kBlackwell}) {
    for (const InputFormat input : kInputs) {
      std::set<int> columns;
      for (int place = 0; place < kChunkColumns; ++place) {
        const int column = Records{input, layout}.column_at(place);
        columns.insert(column);
        EXPECT_EQ(column / block_of(input), place / block_of(input));
      }
      EXPECT_EQ(std::ssize(columns), kChunkColumns);
    }
  }
  constexpr Records kAsStored{InputFormat::kMxfp4, Layout::kTiled};
  for (int column = 0; column < kChunkColumns; ++column) {
    EXPECT_EQ(kAsStored.column_at(TiledLayout::nibble_of(column)), column);
  }
}

TEST(Records, EachMmaHasAWordOfScales) {
  const auto offsets = [](InputFormat input, Layout layout = Layout::kTiled) {
    const Records records{input, layout};
    std::vector<int> all(records.columns() / block_of(input));
    for (int block = 0; int& offset : all) {
      offset = records.scale_offset(records.place_of_block(block++));
    }
    return all;
  };
  EXPECT_THAT(offsets(InputFormat::kMxfp8), testing::ElementsAre(64, 68));
  EXPECT_THAT(offsets(InputFormat::kMxfp4), testing::ElementsAre(64, 65, 68, 69));
  EXPECT_THAT(offsets(InputFormat::kNvfp4), testing::ElementsAre(64, 66, 65, 67, 68, 70, 69, 71));
  EXPECT_THAT(offsets(InputFormat::kMxfp4, Layout::kBlackwell),
              testing::ElementsAre(128, 129, 132, 133, 136, 137, 140, 141));
}

// Packing leaves a scale within the span, zero's byte or, beside codes of zero, any E4M3 byte.
TEST(Records, EveryStoredScaleIsHalvedWhateverLiesBesideIt) {
  std::vector<std::pair<uint32_t, float>> known = {{kE5M3Zero, 0}};
  for (uint32_t byte = 0; byte < 0x7F; ++byte) known.emplace_back(byte, 0);
  constexpr uint32_t kTop = top_exponent(ScaleCode::kE5M3);
  for (uint32_t byte = 8 * (kTop - kWidestHalvedSpan); byte < 8 * (kTop + 1); ++byte) {
    known.emplace_back(byte, stored_scale_value(ScaleCode::kE5M3, byte) / 2);
  }
  for (const auto& [low, low_value] : known) {
    for (const auto& [high, high_value] : known) {
      const uint32_t tops = (low / 128 | high / 128 << 8) * 255;
      const uint32_t halved = halved_scales(low | high << 8, tops);
      ASSERT_EQ(halved & 0xFFFF8080, 0);
      ASSERT_EQ(e4m3_value(halved & 255), low_value);
      ASSERT_EQ(e4m3_value(halved >> 8), high_value);
    }
  }
}

TEST(Records, WhatTheyCannotHoldIsRefused) {
  const Device device = after_tune(describe_gpu(120, ANYFP4_ALL_IMAGES));
  Problem problem{
      .first = sized(kFormats[0], 4096, 4096), .precision = Precision::kA4, .tokens = 8192};
  constexpr const char* kName = "sm120_tiled_nvfp4_256x128";
  EXPECT_EQ(explain(problem, device)["kernel"], kName);
  problem.scale_span = kWidestHalvedSpan + 1;
  EXPECT_THAT([&] { select_plan(problem, device, kName); },
              ThrowsMessage<Error>(HasSubstr("more than 2^13 apart")));
  const Problem wide{.first = sized(kFormats[0], 1 << 18, 128),
                     .down = sized(kFormats[0], 128, 1 << 18),
                     .experts = 2,
                     .precision = Precision::kA4,
                     .tokens = 100};
  EXPECT_THAT(explain(wide, device)["rejected"][kName], HasSubstr("too wide"));
}

TEST(Records, KIsSplitOnlyWithinOneWaveAndTheWorkspace) {
  for (const int capability : {100, 110, 120, 121}) {
    const Device device = describe_gpu(capability, ANYFP4_ALL_IMAGES);
    for (const Kernel& kernel : all_kernels()) {
      if (!splits_k(kernel) || device_refusal(kernel, device) != nullptr) continue;
      const Format format = weight_format(kernel.input);
      int most_parts = 0;
      for (const int64_t rows : {16, 1000, 1024, 4096, 24576}) {
        Problem problem{.first = {format, usual_block(format), rows, 12288},
                        .precision = Precision::kA4};
        size_t for_fewer = 0;
        for (problem.tokens = 1; problem.tokens < 9000; problem.tokens += 1 + problem.tokens / 5) {
          const Plan plan = plan_for(kernel, problem, device);
          const int parts = plan.first.k_blocks;
          const int64_t tiles =
              ceil_div(rows, plan.first.rows()) * ceil_div(problem.tokens, kernel.tokens);
          ASSERT_TRUE(parts == 1 || (parts * tiles <= device.sm_count && rows % 16 == 0));
          const size_t bytes = workspace_bytes(problem, device);
          ASSERT_LE(kernel.family->used_workspace_bytes(plan, problem, device), bytes);
          ASSERT_LE(std::exchange(for_fewer, bytes), bytes);
          most_parts = std::max(most_parts, parts);
        }
      }
      EXPECT_GT(most_parts, 1) << kernel.name;
    }
  }
}

// Blocks 0 and 1 span all that those kernels take, with each mantissa at either end. Block 2 has
// codes of zero, and so any scale.
TEST_P(DeviceTest, Nvfp4ScalesOverTheWidestSpanThatCanBeHalved) {
  const auto scale = [](int64_t row, int64_t block) {
    const int64_t top = 8 * 14 + row % 15;
    return block == 0 ? top : block == 1 ? (top / 8 - kWidestHalvedSpan) * 8 + row / 16 : row;
  };
  const LayerSpec spec{
      .parts = {made_of(
          sized(kFormats[0], 127, 48),
          [](int64_t row, int64_t k) { return k < 32 ? (row + k) % 16 : k & 8; }, scale)}};
  EXPECT_EQ(Layer(spec, backend()).problem(1, 1, Dtype::kBf16).scale_span, kWidestHalvedSpan);
  Inputs inputs{.tokens = 48, .x = std::vector<float>(size_t{48} * 48)};
  for (size_t i = 0; i < 48; ++i) inputs.x[49 * i] = 1.5F;
  expect_reference(spec, inputs);
}

// On Hopper, of each pair one is the longest that fits a stage of some kernel, and the other takes
// a launch for each GEMM. On Blackwell their scales take several stages.
TEST_P(DeviceTest, IntermediatesAroundTheSizeOfAStage) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU quantizes nothing";
  for (const auto& [format, width] : {std::pair{kFormats[0], 8704},
                                      {kFormats[0], 8720},
                                      {kFormats[2], 5120},
                                      {kFormats[2], 5152},
                                      {kFormats[2], 17440}}) {
    const LayerSpec spec = random().moe(sized(format, width, 32), 2, ActivationKind::kRelu2);
    expect_reference(spec, random_inputs(random(), spec, 19, 1, Dtype::kBf16), 4);
  }
}

// The up GEMM passes on the squares of its inputs, and the down GEMM each value that it is given.
// So a code or a scale of the intermediate in the wrong place shows. The blocks' magnitudes lie up
// to 2^24 apart, which takes NVFP4's scales through their subnormals to zero.
TEST_P(DeviceTest, EveryIntermediateKeepsItsPlaceAndItsBlocksScale) {
  for (const auto& [format, size] : {std::pair{kFormats[0], 304}, {kFormats[2], 288}}) {
    const auto identity = [&] {
      return made_of(
          sized(format, size, size), [](int64_t row, int64_t k) { return row == k ? 2 : 0; },
          [&](auto...) { return format.block == 16 ? 0x38 : 127; });
    };
    for (const ActivationKind kind : {ActivationKind::kRelu2, ActivationKind::kSwiglu}) {
      LayerSpec spec{.down = identity(), .moe = {.activation = Activation::of(kind)}};
      spec.parts.assign(spec.gated() ? 2 : 1, identity());
      spec.down->experts[0].input_scale = spec.gated() ? 0.3F : 0;
      Inputs inputs = random_inputs(random(), spec, 121, 1, Dtype::kBf16);
      for (size_t i = 0; i < inputs.x.size(); ++i) {
        inputs.x[i] = std::ldexp(inputs.x[i], -static_cast<int>(i / format.block * 7 % 13));
      }
      expect_reference(spec, inputs);
    }
  }
}

TEST_P(DeviceTest, SmallLayersInEveryCountOfPartsOfK) {
  const Device& device = backend().device();
  if (device.capability < 100) GTEST_SKIP() << "needs a Blackwell GPU or a twin of one";
  for (const auto& [format, dtype] :
       {std::pair{kFormats[0], Dtype::kBf16}, {kFormats[2], Dtype::kFp16}}) {
    const LayerSpec spec = random().linear(sized(format, 80, 2048 + 96), true);
    const Inputs inputs = random_inputs(random(), spec, 21, 1, dtype);
    Reference reference(spec, inputs);
    int runs = 0;
    for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
      Plan plan = layer.plan(trial.call());
      if (!splits_k(plan.kernel())) return;
      for (plan.first.k_blocks = 1; plan.first.k_blocks <= 8; ++plan.first.k_blocks, ++runs) {
        trial.poison();
        layer.run(trial.call(), plan);
        expect_match(reference, layer, trial);
      }
    });
    EXPECT_GE(runs, device.has_tcgen05() ? 8 : 16);
  }
}

// SM120's warps share out a job's tokens in one, two or four ways, by its slabs of rows. The
// experts' counts of tokens leave them every width.
TEST_P(DeviceTest, JobsOfEveryCountOfSlabs) {
  if (backend().device().capability < 100) GTEST_SKIP() << "needs a Blackwell GPU or a twin of one";
  constexpr int kExperts = 19;
  std::vector<int64_t> ids;
  for (int expert = 0; expert < kExperts; ++expert) ids.insert(ids.end(), 7 * expert + 2, expert);
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    for (const ActivationKind kind : {ActivationKind::kSwiglu, ActivationKind::kRelu2}) {
      for (int64_t slabs = 1; slabs <= 4; ++slabs) {
        const int64_t width = slabs * (kind == ActivationKind::kSwiglu ? 32 : 64);
        const LayerSpec spec =
            random().moe(sized(format, width, 64 * (5 - slabs)), kExperts, kind, true);
        Inputs inputs = random_inputs(random(), spec, std::ssize(ids), 1,
                                      slabs % 2 == 0 ? Dtype::kBf16 : Dtype::kFp16);
        inputs.ids = ids;
        expect_reference(spec, inputs, inputs.tokens, is_persistent_on_blackwell);
      }
    }
  }
}

// Its jobs are cut into four and into two, and the last tile leaves some pieces no token.
TEST_P(DeviceTest, ALinearLayerWithAShortLastWave) {
  const Device& device = backend().device();
  if (device.capability < 100) GTEST_SKIP() << "needs a Blackwell GPU or a twin of one";
  const int tile = device.has_tcgen05() ? 192 : 128;
  for (const auto& [format, left] :
       {std::pair{kFormats[0], 2}, {kFormats[2], device.sm_count / 2}}) {
    const LayerSpec spec = random().linear(sized(format, 48, 64), true);
    const int tokens = (device.sm_count + left) * tile - 70;
    expect_reference(spec, random_inputs(random(), spec, tokens, 1, Dtype::kBf16), tokens,
                     splits_k);
  }
}

}  // namespace
}  // namespace anyfp4::core
