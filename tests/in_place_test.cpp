// Weights in TensorRT-Edge-LLM's layout, read in place by every kernel that can.

#include <gmock/gmock.h>

#include "device_test.h"
#include "format/names.h"
#include "harness/exported.h"

namespace anyfp4::core {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class InPlaceTest : public DeviceTest {
 protected:
  static void expect_in_place(LayerSpec spec, const Inputs& inputs, bool in_halves = false) {
    spec.precision = Precision::kA4;
    const Exported exported(spec, backend(), in_halves);
    const Layer layer(exported.spec(), backend());
    EXPECT_EQ(layer.packed_bytes(), 0);
    Trial trial(layer, inputs);
    exported.lend_to(trial.call());

    Reference reference(spec, inputs);
    const bool whole = spec.inputs() % 128 == 0 && spec.parts[0].shape.rows % 128 == 0;
    for (const Precision precision : {Precision::kA16, Precision::kA4}) {
      for (const std::string_view kernel : kernels(
               Layout::kBlackwell, precision, spec.down.has_value(), inputs.tokens, inputs.top_k)) {
        if (precision == Precision::kA4 && (!whole || kernel.find("nvfp4") == std::string::npos))
          continue;
        if (in_halves && kernel.starts_with("sm120_nvfp4_128x")) continue;
        SCOPED_TRACE(fmt::format("kernel '{}', {}, {} tokens, {}x{}", kernel, name_of(inputs.dtype),
                                 inputs.tokens, spec.parts[0].shape.rows, spec.inputs()));
        trial.call().kernel = kernel;
        trial.poison();
        layer.run(trial.call());
        expect_match(reference, layer, trial);
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, InPlaceTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(InPlaceTest, SmallLayersWithAGate) {
  const LayerSpec spec = exportable(random(), 128, 128, 2, ActivationKind::kSwiglu);
  for (const bool in_halves : {false, true}) {
    expect_in_place(spec, random_inputs(random(), spec, 3, 2, Dtype::kFp16), in_halves);
  }
}

// At 64 the two orders are one, and at 192 the gate starts inside a tile of scales.
TEST_P(InPlaceTest, AllUpRowsAndThenAllGateRows) {
  for (const auto& [outputs, activation] : {std::pair{64, ActivationKind::kSwiglu},
                                            {192, ActivationKind::kGeglu},
                                            {384, ActivationKind::kSwiglu},
                                            {192, ActivationKind::kRelu2}}) {
    const LayerSpec spec = exportable(random(), 256, outputs, 5, activation);
    for (const int64_t tokens : {1, 9, 150}) {
      expect_in_place(spec, random_inputs(random(), spec, tokens, 3, Dtype::kFp16), true);
    }
  }
}

// Sizes that fill the scales' tiles of 128 rows, and sizes that don't.
TEST_P(InPlaceTest, LinearAndExpertsOfEachShape) {
  for (const auto& [inputs, outputs, experts, activation] :
       {std::tuple{384, 384, 0, ActivationKind::kSwiglu},
        {192, 176, 0, ActivationKind::kSwiglu},
        {256, 384, 5, ActivationKind::kSwiglu},
        {320, 192, 5, ActivationKind::kGeglu},
        {384, 256, 5, ActivationKind::kRelu2},
        {192, 320, 5, ActivationKind::kRelu2}}) {
    const LayerSpec spec = exportable(random(), inputs, outputs, experts, activation);
    for (const auto& [tokens, dtype] :
         {std::pair{1, Dtype::kFp16}, {9, Dtype::kBf16}, {150, Dtype::kFp16}}) {
      expect_in_place(spec, random_inputs(random(), spec, tokens, 3, dtype));
    }
  }
}

// Packing would have cleaned these up.
TEST_P(InPlaceTest, A1EveryLegalScale) {
  LayerSpec spec{
      .parts = {made_of(
          sized(kFormats[0], 128, 128), [](int64_t r, int64_t k) { return (r + k) % 16; },
          [](int64_t row, int64_t) { return row % 127; })}};
  spec.parts[0].experts[0].global_scale = 1.0F / 64;
  for (const Dtype dtype : dtypes())
    expect_in_place(spec, random_inputs(random(), spec, 2, 1, dtype));
}

TEST_P(InPlaceTest, AGlobalScaleAtTheEndOfFp32) {
  LayerSpec spec = exportable(random(), 128, 128, 0, {});
  spec.parts[0].experts[0].global_scale = 0x1p124F;
  Inputs inputs = random_inputs(random(), spec, 70, 1, Dtype::kBf16);
  for (float& x : inputs.x) x *= 0x1p-60F;
  expect_in_place(spec, inputs);
}

TEST_P(InPlaceTest, WhatCannotBeReadSaysWhy) {
  const auto expect_refusal = [](const std::function<void()>& action, const char* cause) {
    EXPECT_THAT(action, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  for (const auto& [spec, cause] : {std::pair{InPlaceSpec{96, 16}, "16 x 96 is not"},
                                    {InPlaceSpec{64, 24}, "24 x 64 is not"},
                                    {InPlaceSpec{64, 32, 2}, "tiles of 64 x 64"},
                                    {InPlaceSpec{0, 64}, "empty or too large"},
                                    {InPlaceSpec{1 << 29, 1 << 29, 1 << 20}, "too large"},
                                    {InPlaceSpec{1 << 20, 1 << 17, 1, true}, "too large"},
                                    {InPlaceSpec{64, 64, -1}, "experts must be"}}) {
    expect_refusal([&spec = spec] { const Layer layer(spec, backend()); }, cause);
  }

  const LayerSpec spec = exportable(random(), 64, 64, 2, ActivationKind::kRelu2);
  const Exported exported(spec, backend());
  const Layer layer(exported.spec(), backend());
  Trial trial(layer, random_inputs(random(), spec, 1, 1, Dtype::kFp16));
  Call& call = trial.call();
  expect_refusal([&] { layer.run(call); }, "needs a weight");
  exported.lend_to(call);
  InPlaceWeight shifted = *std::exchange(call.down_weight, {});
  expect_refusal([&] { layer.run(call); }, "needs a down_weight");
  shifted.scales = static_cast<const uint8_t*>(shifted.scales) + 4;
  call.down_weight = shifted;
  expect_refusal([&] { layer.run(call); }, "down_weight->scales must start at a multiple of 16");
  expect_refusal([&] { Layer(spec, backend()).run(call); }, "takes no weight");
}

TEST(InPlace, NativeKernelsTakeOnlyWholeTiles) {
  for (const int capability : {110, 120}) {
    const Device device = after_tune(describe_gpu(capability, ANYFP4_ALL_IMAGES));
    for (const int64_t width : {2688, 2624}) {
      const Problem problem{.first = sized(kFormats[0], width, 1024),
                            .down = sized(kFormats[0], 1024, width),
                            .experts = 512,
                            .layout = Layout::kBlackwell,
                            .in_place = true,
                            .precision = Precision::kA4,
                            .tokens = 4096,
                            .top_k = 22,
                            .dtype = Dtype::kFp16};
      EXPECT_EQ(needs_admission(select_plan(problem, device).kernel()), width % 128 == 0);
    }
  }
}

TEST(InPlace, HalvesGetNativeKernelsToo) {
  for (const auto& [capability, kernel] :
       {std::pair{110, "sm100_tmem_nvfp4_256x128"}, {120, "sm120_nvfp4_256x128"}}) {
    const Problem problem{.first = sized(kFormats[0], 1536, 2048),
                          .down = sized(kFormats[0], 2048, 768),
                          .experts = 128,
                          .layout = Layout::kBlackwell,
                          .in_place = true,
                          .in_halves = true,
                          .precision = Precision::kA4,
                          .tokens = 4096,
                          .top_k = 8};
    const Device device = after_tune(describe_gpu(capability, ANYFP4_ALL_IMAGES));
    EXPECT_STREQ(select_plan(problem, device).kernel().name, kernel);
  }
}

}  // namespace
}  // namespace anyfp4::core
