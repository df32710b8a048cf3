// Every legal scale decodes exactly, and no conversion changes a weight.

#include <gmock/gmock.h>

#include "device_test.h"

namespace anyfp4::core {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// With an identity matrix for x, a layer returns its weights, here times `value`.
Inputs identity_inputs(int64_t size, Dtype dtype, float value = 1) {
  Inputs inputs{.tokens = size, .dtype = dtype, .x = std::vector<float>(size * size)};
  for (int64_t i = 0; i < size; ++i) inputs.x[i * size + i] = value;
  return inputs;
}

std::vector<float> transposed_weights(const Weight& weight, Dtype dtype, float factor = 1) {
  const auto [format, block, rows, columns] = weight.shape;
  std::vector<float> values(rows * columns);
  std::vector<double> row(columns);
  for (int64_t n = 0; n < rows; ++n) {
    dequantize_row(weight, 0, n, row);
    for (int64_t k = 0; k < columns; ++k) {
      values[k * rows + n] = round_to(dtype, static_cast<float>(row[k] * factor));
    }
  }
  return values;
}

int every_code(int64_t row, int64_t column) {
  return static_cast<int>((row + 3 * column + column / 16) % 16);
}

TEST_P(DeviceTest, EveryCodeTimesEveryScaleIsExact) {
  for (const WeightShape& format : kFormats) {
    // An NVFP4 row mixes scales freely. An MXFP4 row has one here, and a range of them below.
    const bool nvfp4 = format.format == Format::kNvfp4;
    const Weight weight =
        made_of(sized(format, nvfp4 ? 127 : 255, 160), every_code,
                [&](int64_t row, int64_t block) { return nvfp4 ? (row + 29 * block) % 127 : row; });
    for (const Dtype dtype : dtypes()) {
      // NVFP4 holds 1.5 but not 1. The products still have at most 8 bits.
      const float x = nvfp4 ? 1.5F : 1;
      const std::vector<float> expected = transposed_weights(weight, dtype, x);
      for_each_kernel({.parts = {weight}}, identity_inputs(160, dtype, x),
                      [&](auto& layer, auto& trial) { EXPECT_EQ(run(layer, trial), expected); });
    }
  }
}

TEST_P(DeviceTest, TheWidestSpanThatAKernelAcceptsIsExact) {
  for (const auto& [dtype, span] : {std::pair{Dtype::kFp16, 24}, {Dtype::kBf16, 64}}) {
    const Weight weight = made_of({Format::kMxfp4, 32, 65, 64}, every_code,
                                  [span = span](int64_t row, int64_t block) {
                                    return 139 - (block == row % 2 ? row % (span + 1) : 0);
                                  });
    const std::vector<float> expected = transposed_weights(weight, dtype);
    for_each_kernel({.parts = {weight}}, identity_inputs(64, dtype),
                    [&](auto& layer, auto& trial) { EXPECT_EQ(run(layer, trial), expected); });
  }
}

TEST_P(DeviceTest, AWiderSpanGetsAnotherKernelAndIsNeverClamped) {
  for (const auto& [dtype, low, high] :
       {std::tuple{Dtype::kFp16, 114, 139}, {Dtype::kBf16, 74, 139}, {Dtype::kBf16, 0, 252}}) {
    const Weight weight = made_of(
        {Format::kMxfp4, 32, 20, 64}, every_code,
        [low = low, high = high](int64_t, int64_t block) { return block == 0 ? low : high; });
    const std::vector<float> expected = transposed_weights(weight, dtype);
    for_each_kernel({.parts = {weight}}, identity_inputs(64, dtype), [&](auto& layer, auto& trial) {
      // Block-scaled MMAs don't hold weights in FP16.
      const std::string_view kernel = trial.call().kernel;
      if (kernel.empty() || kernel == "sm80_scalar" ||
          kernel.find("_mxfp") != std::string_view::npos) {
        EXPECT_EQ(run(layer, trial), expected);
      } else {
        EXPECT_THAT([&] { run(layer, trial); }, ThrowsMessage<Error>(HasSubstr("apart")));
      }
    });
  }
}

TEST_P(DeviceTest, AZeroBlockMayHaveAnyScale) {
  // ModelOpt writes such a block as negative zeros with scale byte 0.
  const Weight weight = made_of(
      {Format::kMxfp4, 32, 16, 96}, [](int64_t, int64_t k) { return k / 32 == 1 ? 2 : 8; },
      [](int64_t, int64_t block) { return 127 * block; });
  expect_rows({.parts = {weight}}, {}, {32});
}

// Row r has the scale r, in a block of zeros beside real ones.
TEST_P(DeviceTest, ZerosOfMixedSignsMayHaveAnyScale) {
  const auto layer_with = [&](const std::function<int(int64_t)>& scale_of) {
    return LayerSpec{.parts = {made_of(
                         {Format::kMxfp4, 32, 256, 64},
                         [](int64_t row, int64_t k) { return k >= 32 ? 2 : (row + k) % 3 / 2 * 8; },
                         [&](int64_t row, int64_t block) {
                           return block == 1 || row % 3 == 0 ? 127 : scale_of(row);
                         })}};
  };
  const LayerSpec likely = layer_with([](int64_t row) { return (88 + row % 62) % 144; });
  EXPECT_EQ(Layer(likely, backend()).problem(1, 1, Dtype::kFp16).scale_span, 0);
  expect_rows(likely, {}, {32});

  // The rest cost a layer its FP16 and FP8 kernels, and the very last its BF16 ones too.
  expect_rows(layer_with([](int64_t row) { return row % 254; }), {.only = Dtype::kBf16}, {32});
  const LayerSpec any = layer_with([](int64_t row) { return row % 255; });
  const Layer layer(any, backend());
  for (const Dtype dtype : dtypes()) {
    expect_values(run(layer, Trial(layer, repeat(any, {}, 9, dtype))), 256, dtype, {32});
  }
}

TEST_P(DeviceTest, AScaleOfZeroHidesItsCodes) {
  // Beside them, the first input would show even 2^-24 of a weight.
  const Weight weight = made_of(
      {Format::kNvfp4, 16, 16, 64}, [](int64_t row, int64_t k) { return k < 16 ? row : 0; },
      [](int64_t, int64_t block) { return block == 0 ? 0 : 0x7E; });
  expect_rows({.parts = {weight}}, {.x = {0x1p15F}}, {0});
}

TEST_P(DeviceTest, AScaleThatLeavesFp32WithTheGlobalScaleStillWorks) {
  Weight weight = flat_mxfp4(1, 7);
  weight.experts[0].global_scale = 0x1.8p-40F;
  const LayerSpec spec{.parts = {weight}};
  const Layer layer(spec, backend());
  const Trial trial(layer, repeat(spec, {.x = {0x1p100F}}, 3, Dtype::kBf16));
  expect_values(run(layer, trial), 16, Dtype::kBf16, {0x1.8p-55});
}

TEST_P(DeviceTest, RowScalesAtTheEndsOfFp32) {
  Weight least = flat_mxfp4(1, 0);
  least.experts[0].global_scale = 0x1p-22F;
  Weight most = made_of(
      {Format::kNvfp4, 16, 16, 32}, [](auto...) { return 2; }, [](auto...) { return 0x78; });
  most.experts[0].global_scale = 0x1p124F;
  for (const auto& [weight, x, sum] :
       {std::tuple{least, 0x1p100F, 0x1p-44}, {most, 0x1p-100F, 0x1p37}}) {
    const LayerSpec spec{.parts = {weight}};
    const Layer layer(spec, backend());
    const Trial trial(layer, repeat(spec, {.x = {x}}, 300, Dtype::kBf16));
    expect_values(run(layer, trial), 16, Dtype::kBf16, {sum});
  }
}

TEST_P(DeviceTest, A1TinyScalesBesideTheLargest) {
  constexpr std::array kBytes = {0x00, 0x01, 0x07, 0x08, 0x7E};
  const Weight weight = made_of(
      {Format::kNvfp4, 16, 5, 16}, [](auto...) { return 7; },
      [&](int64_t row, int64_t) { return kBytes[row]; });
  expect_rows({.parts = {weight}}, {}, {0, 0.1875, 1.3125, 1.5, 43008});
}

TEST_P(DeviceTest, A2NoOverflowBeforeTheGlobalScale) {
  Weight weight = made_of(
      {Format::kNvfp4, 16, 16, 256}, [](auto...) { return 7; }, [](auto...) { return 0x7E; });
  weight.experts[0].global_scale = 0x1p-12F;
  expect_rows({.parts = {weight}}, {}, {168});
}

TEST_P(DeviceTest, A3E8M0BeyondTheRangeOfFp16) {
  expect_rows({.parts = {flat_mxfp4(0.5, 103)}}, {.x = {1024}}, {0x1p-10});
  expect_rows({.parts = {flat_mxfp4(6, 147)}}, {.x = {0x1p-14F}}, {12288});
}

TEST_P(DeviceTest, A4TheEndsOfE8M0) {
  expect_rows({.parts = {flat_mxfp4(4, 0)}}, {.x = {0x1p100F}, .only = Dtype::kBf16}, {0x1p-20});
  expect_rows({.parts = {flat_mxfp4(4, 254)}}, {.x = {0x1p-100F}, .only = Dtype::kBf16}, {0x1p34});
}

TEST_P(DeviceTest, A4IllegalScalesAreRefusedByRow) {
  for (const auto& [format, byte] :
       {std::pair{kFormats[2], 0xFF}, {kFormats[0], 0x7F}, {kFormats[0], 0xB8}}) {
    const Weight weight =
        made_of(sized(format, 40, 64), every_code, [byte = byte](int64_t row, int64_t block) {
          return row >= 37 && block == 1 ? byte : 0x38;
        });
    EXPECT_THAT([&] { Layer({.parts = {weight}}, backend()); },
                ThrowsMessage<Error>(HasSubstr("row 37 has a block scale that is NaN")));
  }
}

TEST_P(DeviceTest, A5EachPartHasItsOwnGlobalScale) {
  expect_rows(probe(ActivationKind::kSwiglu, 1, 8), {.ids = {0}, .weights = {1}}, {5.848469});

  LayerSpec fused{.parts = {flat(16, 1, 3), flat(16, 1, 2), flat(16, 1)}};
  fused.parts[1].experts[0].global_scale = 2;
  fused.parts[2].experts[0].global_scale = 4;
  expect_rows(fused, {}, {16, 16, 16, 32, 32, 64});
}

TEST_P(DeviceTest, A6ExpertsThatWereNeverCalibrated) {
  LayerSpec spec = tagged(4);
  spec.precision = Precision::kA4;
  for (Weight* weight : {spec.parts.data(), &spec.down.value()}) {
    weight->experts[0].input_scale = weight->experts[0].input_scale_fp8 = 1;
    weight->experts[3].input_scale = weight->experts[3].input_scale_fp8 = 1e-40F;
  }
  for (const int expert : {0, 1, 2, 3}) {
    expect_rows(spec, {.ids = {expert}, .weights = {1}}, {expert + 1.0});
  }
}

TEST_P(DeviceTest, A7ARowOfZerosBetweenTheGemms) {
  LayerSpec spec = tagged(2);
  spec.precision = Precision::kA8;
  expect_rows(spec, {.x = {-1}, .ids = {1}, .weights = {1}}, {0});
}

TEST_P(DeviceTest, A8OutliersAreNotClipped) {
  expect_rows({.parts = {flat(16, 0.5)}, .precision = Precision::kA4}, {.x = {4096}}, {32768});
}

TEST_P(DeviceTest, B2NibbleOrder) {
  Weight weight = made_of(
      {Format::kNvfp4, 16, 16, 16}, [](int64_t, int64_t k) { return k == 0   ? 2
                                                                    : k == 1 ? 7
                                                                             : 0; },
      [](auto...) { return 0x38; });
  ASSERT_EQ(weight.experts[0].codes.at(0, 0), 0x72);
  expect_rows({.parts = {weight}}, {.x = {1, 0}}, {1});
  expect_rows({.parts = {weight}}, {.x = {0, 1, 0}}, {6});
  weight.high_nibble_first = true;
  expect_rows({.parts = {weight}}, {.x = {1, 0}}, {6});
}

TEST_P(DeviceTest, B3ActivationsAreNotQuantizedUnasked) {
  expect_rows({.parts = {flat(16, 1)}}, {.x = {1.125, 1}}, {16.125});
}

TEST_P(DeviceTest, B5InputMultipliers) {
  Weight weight = flat(16, 1);
  weight.experts[0].pre_quant_scale.assign(16, 2);
  expect_rows({.parts = {weight}}, {}, {32});
  const LayerSpec differing{.parts = {weight, flat(16, 1)}};
  EXPECT_THAT([&] { Layer(differing, backend()); },
              ThrowsMessage<Error>(HasSubstr("pre_quant_scale must be the same")));

  // Experts share the multiplier of their input, and have their own for the intermediate.
  LayerSpec moe = random().moe(sized(kFormats[0], 48, 80), 3, ActivationKind::kSwiglu);
  const std::vector<float> shared = random().gaussian(80);
  for (const int expert : {0, 1, 2}) {
    for (Weight& part : moe.parts) part.experts[expert].pre_quant_scale = shared;
    if (expert > 0) moe.down.value().experts[expert].pre_quant_scale = random().gaussian(48);
  }
  for (const Dtype dtype : dtypes())
    expect_reference(moe, random_inputs(random(), moe, 9, 2, dtype));
}

}  // namespace
}  // namespace anyfp4::core
