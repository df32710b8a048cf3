// The MoE layers of published models, at their real sizes, on the kernels that the planner picks.

#include <set>

#include "device_test.h"

namespace anyfp4::core {
namespace {

struct Model {
  const char* name;
  WeightShape up;
  int64_t experts;
  int64_t top_k;
  ActivationKind activation;
  bool bias = false;
};

class FullSizeTest : public testing::TestWithParam<Model> {};

TEST_P(FullSizeTest, MatchesTheReference) {
  const Backend* gpu = gpu_backend(-1);
  if (gpu == nullptr) GTEST_SKIP() << "needs a GPU";
  const Model& model = GetParam();
  Synthetic random;
  LayerSpec spec = random.moe(model.up, model.experts, model.activation, model.bias);
  spec.precision = Precision::kA4;
  const Layer layer(spec, *gpu);
  for (const int64_t tokens : {1, 2, 9, 1000, 32768}) {
    SCOPED_TRACE(fmt::format("{} tokens", tokens));
    const Inputs inputs = random_inputs(random, spec, tokens, model.top_k, Dtype::kBf16);
    const Trial trial(layer, inputs);
    Reference reference(spec, inputs, 24);
    std::set<Arithmetic> seen;
    for (const Precision allowed : {Precision::kA16, Precision::kA8, Precision::kA4}) {
      Problem problem = layer.problem(tokens, model.top_k, inputs.dtype);
      problem.precision = allowed;
      const Plan plan = select_plan(problem, gpu->device());
      if (tokens == 32768 && allowed == Precision::kA4 && gpu->device().has_fp4() &&
          gpu->device().has_cutlass) {
        EXPECT_TRUE(needs_admission(plan.kernel()));
      }
      if (!seen.insert(plan.arithmetic).second) continue;
      trial.poison();
      layer.run(trial.call(), plan);
      const Comparison result =
          compare(reference.at(plan.arithmetic), trial.output(reference.sample()));
      EXPECT_EQ(result.wrong, 0) << result.worst_element;
      // What wasn't written, here or in an earlier step, is still NaN.
      const std::vector<float> all = trial.output();
      EXPECT_TRUE(std::all_of(all.begin(), all.end(), [](float y) { return std::isfinite(y); }));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Of, FullSizeTest,
    testing::Values(
        Model{"Qwen3Next", sized(kFormats[0], 512, 2048), 512, 10, ActivationKind::kSwiglu},
        Model{"Nemotron3Super", sized(kFormats[0], 2688, 1024), 512, 22, ActivationKind::kRelu2},
        Model{"Nemotron3Nano", sized(kFormats[0], 1856, 2688), 128, 6, ActivationKind::kRelu2},
        Model{"GptOss120b", sized(kFormats[2], 2880, 2880), 128, 4, ActivationKind::kGptOss, true}),
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace anyfp4::core
