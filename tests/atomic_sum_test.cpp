// MoE layers whose experts may add straight into the output.

#include <gmock/gmock.h>

#include "device_test.h"
#include "plan/explain.h"
#include "plan/planner.h"

namespace anyfp4::core {
namespace {

using testing::HasSubstr;

bool is_persistent(const Kernel& kernel) {
  return is_named(kernel, "_experts_") || is_persistent_on_blackwell(kernel);
}

TEST_P(DeviceTest, SmallLayersWithAnAtomicSum) {
  LayerSpec spec = random().moe(sized(kFormats[0], 128, 80), 3, ActivationKind::kSwiglu);
  random().add_shared(spec, 128);
  spec.atomic_sum = true;
  Inputs inputs = random_inputs(random(), spec, 40, 2, Dtype::kBf16);
  inputs.shared_weights = random().gaussian(40);
  Reference reference(spec, inputs);
  for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
    const Plan plan = layer.plan(trial.call());
    EXPECT_EQ(plan.arithmetic.atomic_sum, is_persistent(plan.kernel()));
    layer.run(trial.call());
    expect_match(reference, layer, trial);
  });
}

// Every running sum is a small multiple of a quarter, which BF16 holds. So in any order the result
// is exact, and an addition that is lost or made twice shows. Each call finds the last one's sums.
TEST_P(DeviceTest, AnAtomicSumByHand) {
  LayerSpec spec = tagged(6);
  spec.moe.routed_scale = 0.5;
  spec.atomic_sum = true;
  Inputs inputs = repeat(spec, {.ids = {0, 0, 0}, .weights = {1, 0.5, -2}}, 700, Dtype::kBf16);
  std::vector<float> expected;
  for (int64_t token = 0; token < inputs.tokens; ++token) {
    float sum = 0;
    for (int64_t j = 0, digits = token; j < 3; ++j, digits /= 7) {
      const int64_t id = inputs.ids[3 * token + j] = digits % 7 - 1;
      sum += inputs.weights[3 * token + j] * static_cast<float>(id + 1) / 2;
    }
    expected.insert(expected.end(), spec.outputs(), sum);
  }
  for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
    if (!layer.plan(trial.call()).arithmetic.atomic_sum && on_gpu()) return;
    for (int call = 0; call < 3; ++call) layer.run(trial.call());
    EXPECT_EQ(trial.output(), expected);
  });
}

// With several tiles to an expert and several blocks of rows. A narrow intermediate has no room to
// be quantized in place, and so takes two launches.
TEST_P(DeviceTest, AnAtomicSumOfLargerLayers) {
  for (const auto& [format, width] :
       {std::pair{kFormats[0], 256}, {kFormats[2], 256}, {kFormats[2], 32}}) {
    LayerSpec spec = random().moe(sized(format, width, 608), 3, ActivationKind::kRelu2);
    spec.moe.weights_on_input = width == 32;
    spec.atomic_sum = true;
    expect_reference(spec, random_inputs(random(), spec, 400, 2, Dtype::kBf16, Spread::kZipf), 12);
  }
}

// The output is several times what a DGX Spark's L2 would keep, or a Thor's, and not whole passes.
TEST_P(DeviceTest, AnAtomicSumInPasses) {
  if (!backend().device().integrated || !backend().device().has_fp4())
    GTEST_SKIP() << "needs SM110, SM121 or a twin of one";
  LayerSpec spec = random().moe(sized(kFormats[0], 32, 4352), 2, ActivationKind::kRelu2);
  spec.atomic_sum = true;
  spec.precision = Precision::kA4;
  const Inputs inputs = random_inputs(random(), spec, 1400, 2, Dtype::kBf16);
  Reference reference(spec, inputs, 24);
  const Layer layer(spec, backend());
  Trial trial(layer, inputs);
  trial.call().kernel =
      backend().device().has_tcgen05() ? "sm100_tmem_nvfp4_256x128" : "sm120_tiled_nvfp4_256x128";
  layer.run(trial.call());
  expect_match(reference, layer, trial);
}

TEST(AtomicSum, IsOnlyWhereItIsAllowedAndAPlanSaysWhyNot) {
  const Device device = describe_gpu(90, ANYFP4_ALL_IMAGES);
  const Problem allowed{.first = sized(kFormats[0], 1536, 2048),
                        .down = sized(kFormats[0], 2048, 768),
                        .experts = 128,
                        .atomic_sum = true,
                        .tokens = 4096,
                        .top_k = 8};
  EXPECT_TRUE(select_plan(allowed, device).arithmetic.atomic_sum);
  EXPECT_THAT(explain(allowed, device)["notes"].dump(), HasSubstr("an order that varies"));

  const auto expect_in_order = [&](const char* note, auto change) {
    Problem problem = allowed;
    change(problem);
    EXPECT_FALSE(select_plan(problem, device).arithmetic.atomic_sum) << note;
    EXPECT_THAT(explain(problem, device)["notes"].dump(), HasSubstr(note));
  };
  expect_in_order("before the weighted sum", [](Problem& own) { own.atomic_sum = false; });
  expect_in_order("only BF16", [](Problem& own) { own.dtype = Dtype::kFp16; });
  expect_in_order("has a bias", [](Problem& own) { own.has_down_bias = true; });
  expect_in_order("stay in FP32", [](Problem& own) { own.shared = 2; });
  expect_in_order("has no atomic sum", [](Problem& own) { own.batch_invariant = true; });
}

}  // namespace
}  // namespace anyfp4::core
