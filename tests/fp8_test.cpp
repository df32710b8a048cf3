// FP8 activations: how they are scaled, and cases in which the coarse accumulator hides nothing.

#include "format/fp8.h"

#include "device_test.h"
#include "format/reference_quantized.h"
#include "pack/lean.h"

namespace anyfp4::core {
namespace {

TEST(Fp8, RoundingIsToNearestEvenAndSaturates) {
  for (uint32_t byte = 0; byte < 0x7E; ++byte) {
    const double low = scale_value(Format::kNvfp4, byte);
    const double high = scale_value(Format::kNvfp4, byte + 1);
    EXPECT_EQ(round_to_fp8(low + 0.49 * (high - low)), low);
    EXPECT_EQ(round_to_fp8(-(low + high) / 2), byte % 2 == 0 ? -low : -high);
    EXPECT_EQ(round_to_fp8(low + 0.51 * (high - low)), high);
  }
  EXPECT_EQ(round_to_fp8(1e9), 448);
}

TEST(Fp8, ARowsScaleIsTheLeastPowerOfTwoThatClipsNothing) {
  EXPECT_EQ(fp8_scale(448, 0), 1);
  EXPECT_EQ(fp8_scale(std::nextafter(448.0F, 449.0F), 0), 2);
  EXPECT_EQ(fp8_scale(1, 0), 0x1p-8F);
  EXPECT_EQ(fp8_scale(0x1.FEp127F, 0), 0x1p120F);
  EXPECT_EQ(fp8_scale(0x1p-133F, 0), 0x1p-126F);
  EXPECT_EQ(fp8_scale(0, 0), 0x1p-126F);
}

// These sum exactly, to -13128. With 2.25 for the 2.5 they come to -13180, and an H100 gives
// -13184.
TEST(Fp8, TheAccumulatorsBoundCoversEachValueThatAnInputMayHave) {
  const std::vector<double> weights = {160, -320, -160, 52, -80, -160, 52, -52, -80, -52, 208, 208};
  Values x;
  for (const double value : {160., 240., 5., 20., 256., 18., 40., 88., 32., 144., 2.5, 352.}) {
    x.push_back({value, 0});
  }
  EXPECT_EQ(fp8_accumulation_error(weights, x), 0);
  x[10].error = 0.25;
  EXPECT_GE(fp8_accumulation_error(weights, x), 4);
}

TEST(Fp8, AnExcessCountsSignsButNotZeros) {
  std::mt19937 engine(5);  // NOLINT(bugprone-random-generator-seed,cert-msc*)
  std::vector<uint32_t> words = {0x77777777, 0x99999999, 0x88888888, 0};
  while (words.size() < 1000) words.push_back(engine());
  for (const uint32_t word : words) {
    int expected = 0;
    for (int i = 0; i < 8; ++i) {
      const float value = e2m1_value(word >> 4 * i & 15);
      expected += static_cast<int>(value > 0) - static_cast<int>(value < 0);
    }
    EXPECT_EQ(excess_of(word), expected);
  }
}

TEST_P(DeviceTest, ALayersLeanWeighsEachRowByItsOutput) {
  if (!on_gpu()) GTEST_SKIP() << "only GPUs sum in FP8";
  // One row has an excess of -1600, eight have 800, and the rest none.
  const auto code = [](int64_t row, int64_t k) {
    if (k < 1600 && row == 70) return 10;
    return (k < 800 && row < 8) || k % 2 == 0 ? 3 : 11;
  };
  for (const Layout layout : layouts()) {
    const LayerSpec spec{
        .parts = {made_of(sized(kFormats[0], 99, 2048), code, [](auto...) { return 0x38; })}};
    EXPECT_EQ(Layer(spec, backend(), layout).problem(1, 1, Dtype::kBf16).lean,
              (4 * 1600 + 8 * 800) / 12);
  }
}

TEST_P(DeviceTest, AStaticScaleIsUsedOnlyWhereItIsSafe) {
  LayerSpec spec{.parts = {flat(16, 1), flat(16, 1)}};
  // With the scale 0.375, x = 1 is rounded to 2.75 x 0.375. A scale of its own keeps it exact.
  constexpr double kStatic = 16 * 1.03125;
  for (const auto& [first, second, x, y] : {std::tuple{0.375F, 0.375F, 1.0F, kStatic},
                                            {0.0F, 0.375F, 1.0F, kStatic},
                                            {0.375F, 0.01F, 1.0F, kStatic},
                                            {0.375F, 0.375F, 256.0F, 4096.0},
                                            {0.375F, 0.375F, 0x1p-12F, 0x1p-8},
                                            {0.0F, 1e-40F, 1.0F, 16.0}}) {
    spec.parts[0].experts[0].input_scale_fp8 = first;
    spec.parts[1].experts[0].input_scale_fp8 = second;
    const Inputs inputs = repeat(spec, {.x = {x}}, 3, Dtype::kBf16);
    EXPECT_EQ(Reference(spec, inputs).at({InputFormat::kFp8}).value, std::vector(3 * 32, y));
    expect_reference(spec, inputs);
  }
}

TEST_P(DeviceTest, EveryCodeTimesEveryScaleThatFp8Holds) {
  for (const WeightShape& format : kFormats) {
    // Each row's last block has its largest scale, and the others lie up to 2^11 below it.
    const bool nvfp4 = format.format == Format::kNvfp4;
    const int64_t last = 416 / format.block - 1;
    const LayerSpec spec{
        .parts = {made_of(
            sized(format, 126, 416), [](int64_t row, int64_t k) { return (row + 3 * k) % 16; },
            [&](int64_t row, int64_t block) {
              if (!nvfp4) return 70 + row - (last - block) % 12;
              return std::max<int64_t>(row + 1 - (last - block) * 11 % 89, row < 72 ? 1 : 8);
            })}};
    EXPECT_EQ(Layer(spec, backend()).problem(1, 1, Dtype::kBf16).scale_span, 11);
    Inputs inputs{.tokens = 416, .x = std::vector<float>(size_t{416} * 416)};
    for (int i = 0; i < 416; ++i) inputs.x[size_t{417} * i] = 1;
    Reference reference(spec, inputs);
    if (!nvfp4) {
      EXPECT_EQ(reference.at({InputFormat::kFp8}).value, reference.at({}).value);
    }
    expect_reference(spec, inputs);
  }
}

// Weights of -2 to 2 and x of -1 to 1, whose sums stay under 2^13. All precisions then agree to the
// last bit, and one wrong product shows.
TEST_P(DeviceTest, ExactlySummableLayers) {
  std::mt19937 engine(3);  // NOLINT(bugprone-random-generator-seed,cert-msc*)
  const auto integers = [&](const WeightShape& shape, int64_t experts) {
    const int one = shape.format == Format::kNvfp4 ? 0x38 : 127;
    const int twice = shape.format == Format::kNvfp4 ? 0x40 : 128;
    Weight weight{.shape = shape};
    while (std::ssize(weight.experts) < experts) {
      weight.experts.push_back(made_of(
                                   shape, [&](auto...) { return static_cast<int>(engine() & 10); },
                                   [&](auto...) { return engine() % 2 == 0 ? one : twice; })
                                   .experts[0]);
    }
    return weight;
  };
  for (const WeightShape& format : kFormats) {
    const LayerSpec linear{.parts = {integers(sized(format, 200, 4096 + format.block), 1)}};
    // With these constants the activation is clamp(up) x min(gate, 2), or 0 for a negative gate.
    LayerSpec moe{
        .parts = {integers(sized(format, 288, 1056), 3), integers(sized(format, 288, 1056), 3)},
        .down = integers(sized(format, 1056, 288), 3),
        .moe = {.activation = Activation::of(ActivationKind::kSwigluClamped)}};
    moe.moe.activation.alpha = 1000;
    moe.moe.activation = moe.moe.activation.limited_to(2);
    for (const LayerSpec& spec : {linear, moe}) {
      Inputs inputs = random_inputs(random(), spec, 150, 2, Dtype::kFp16);
      for (float& x : inputs.x) x = static_cast<float>(engine() % 3) - 1;
      std::fill(inputs.weights.begin(), inputs.weights.end(), 1);
      Reference reference(spec, inputs);
      for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
        // NVFP4 turns 1 into 33/32, and BF16 sums lose bits, but each leaves the sums exact.
        const Arithmetic own = layer.plan(trial.call()).arithmetic;
        const bool rounds = own.input == InputFormat::kNvfp4 || own.bf16_sums;
        std::vector<float> exact;
        for (const double y : reference.at(rounds ? own : Arithmetic{}).value) {
          exact.push_back(rounds ? round_to(inputs.dtype, static_cast<float>(y))
                                 : static_cast<float>(y));
        }
        EXPECT_TRUE(run(layer, trial) == exact);
      });
    }
  }
}

// The two experts return 513 and 512, which BF16 can't tell apart.
TEST_P(DeviceTest, ExpertsOutputsAreRoundedOnlyWhereThePlanSaysSo) {
  const LayerSpec spec = tagged(513);
  const Inputs inputs = repeat(spec, {.ids = {512, 511}, .weights = {1, -1}}, 9, Dtype::kBf16);
  for_each_kernel(spec, inputs, [](const Layer& layer, const Trial& trial) {
    const bool rounded = has_bf16_partials(layer.plan(trial.call()).arithmetic, Dtype::kBf16);
    expect_values(run(layer, trial), 32, Dtype::kBf16, {rounded ? 0.0 : 1.0});
  });
}

TEST_P(DeviceTest, AnInputThatIsNotFiniteIsNotHidden) {
  for (const auto& [weight, bad] : {std::pair{flat(32, 1), INFINITY},
                                    {flat(32, 1), NAN},
                                    {flat_mxfp4(1, 127), INFINITY},
                                    {flat_mxfp4(1, 127), NAN}}) {
    const LayerSpec spec{.parts = {weight}};
    for_each_kernel(spec, repeat(spec, {.x = {bad, 1}}, 2, Dtype::kBf16),
                    [](const Layer& layer, const Trial& trial) {
                      backend().fill(trial.call().out, 0, size_t{2} * 16 * 2);
                      for (const float y : run(layer, trial)) ASSERT_FALSE(std::isfinite(y));
                    });
  }
}

// It has to get through the intermediate too, and must leave the other token alone.
TEST_P(DeviceTest, AnExpertsInputThatIsNotFiniteIsNotHidden) {
  for (const WeightShape& format : {kFormats[0], kFormats[2]}) {
    const LayerSpec spec = random().moe(sized(format, 64, 64), 2, ActivationKind::kSwiglu);
    for (const float bad : {INFINITY, NAN}) {
      Inputs inputs = random_inputs(random(), spec, 2, 2, Dtype::kBf16);
      inputs.x[64 + 5] = bad;
      for_each_kernel(spec, inputs, [](const Layer& layer, const Trial& trial) {
        backend().fill(trial.call().out, 0, size_t{2} * 64 * 2);
        const std::vector<float> y = run(layer, trial);
        for (size_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isfinite(y[i]), i < 64) << i;
      });
    }
  }
}

}  // namespace
}  // namespace anyfp4::core
