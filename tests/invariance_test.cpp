// A batch-invariant layer gives a token the same bits whatever comes with it.

#include <gmock/gmock.h>

#include <set>

#include "device_test.h"
#include "plan/explain.h"

namespace anyfp4::core {
namespace {

Inputs part_of(const Inputs& whole, int64_t first, int64_t tokens) {
  const auto cut = [&]<typename T>(const std::vector<T>& values) {
    const int64_t width = std::ssize(values) / whole.tokens;
    return std::vector<T>(values.begin() + first * width,
                          values.begin() + (first + tokens) * width);
  };
  return {tokens, whole.dtype, cut(whole.x), whole.top_k, cut(whole.ids), cut(whole.weights)};
}

class InvarianceTest : public DeviceTest {
 protected:
  void expect_invariant(LayerSpec spec) {
    spec.precision = Precision::kA4;
    spec.batch_invariant = true;
    const Layer layer(spec, backend());
    for (const Dtype dtype : dtypes()) {
      const Inputs inputs = random_inputs(random(), spec, 300, 3, dtype);
      const Trial whole(layer, inputs);
      const std::vector<float> expected = run(layer, whole);
      Reference reference(spec, inputs, 8);
      expect_match(reference, layer, whole);
      for (const auto& [first, tokens] : {std::pair{0, 1}, {299, 1}, {7, 2}, {31, 17}, {99, 100}}) {
        Trial trial(layer, part_of(inputs, first, tokens));
        // The planner may choose any of them at some size.
        for (const Kernel& kernel : all_kernels()) {
          if (refusal(kernel, layer.piece(trial.call()), layer.device()) != nullptr) continue;
          if (on_gpu() && traits_of(kernel).last_resort) continue;
          trial.call().kernel = kernel.name;
          trial.poison();
          const std::vector<float> part = run(layer, trial);
          EXPECT_TRUE(std::equal(part.begin(), part.end(), &expected[first * layer.outputs()]))
              << kernel.name << " with " << tokens << " tokens";
        }
      }
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, InvarianceTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(InvarianceTest, LinearAndExperts) {
  for (const WeightShape& format : kFormats) {
    expect_invariant(random().linear(sized(format, 301, 1696), true));
    expect_invariant(random().moe(sized(format, 160, 288), 7, ActivationKind::kGptOss, true));
  }
}

TEST(Invariance, NoGpuSplitsKOrRoundsAtAnyBatch) {
  for (const int capability : known_capabilities()) {
    const Device device = after_tune(describe_gpu(capability, ANYFP4_ALL_IMAGES));
    for (const int64_t experts : {0, 128}) {
      Problem problem{.first = sized(kFormats[0], 1536, 2048),
                      .down = sized(kFormats[0], 2048, 768),
                      .experts = experts,
                      .precision = Precision::kA4,
                      .batch_invariant = true,
                      .top_k = experts > 0 ? 8 : 1};
      EXPECT_EQ(default_layout(problem, device), Layout::kTiled);
      std::set<Arithmetic> kinds;
      for (problem.tokens = 1; problem.tokens < 40000; problem.tokens += 1 + problem.tokens / 3) {
        const Plan plan = select_plan(problem, device);
        EXPECT_THAT(plan.kernel().name, testing::StartsWith("sm80_prefill"));
        for (const Launch& own : {plan.first, plan.down}) EXPECT_EQ(own.k_warps * own.k_blocks, 1);
        kinds.insert(plan.arithmetic);
      }
      EXPECT_EQ(kinds.size(), 1);
      EXPECT_THAT(explain(problem, device)["notes"].dump(), testing::HasSubstr("batch-invariant"));
      EXPECT_THAT([&] { select_plan(problem, device, "sm80_decode_8"); },
                  testing::ThrowsMessage<Error>(testing::HasSubstr("sums in another order")));
    }
  }
}

}  // namespace
}  // namespace anyfp4::core
