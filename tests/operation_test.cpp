// All that the TensorRT plugins do without TensorRT's headers. tensorrt/ tests the rest.

#include <gmock/gmock.h>

#include "edge_llm.h"

namespace anyfp4::tensorrt {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// `changes` win.
Attributes small_moe(Attributes changes = {}) {
  changes.merge(Attributes{{"num_experts", 12},
                           {"top_k", 3},
                           {"hidden_size", 128},
                           {"moe_inter_size", 128},
                           {"activation_type", 2},
                           {"routed_scaling_factor", 2.5F}});
  return changes;
}

void expect_reference(core::Node& node, const Operation& operation, int64_t tokens) {
  ASSERT_EQ(operation.tokens_of(node.shapes({tokens})), tokens);
  node.expect_reference(tokens, operation.workspace_bytes(tokens),
                        [&](const Buffers& buffers) { operation.run(tokens, buffers); });
}

TEST(Operation, MoeWithEachRouterAndActivation) {
  for (const Attributes& changes : std::vector<Attributes>{
           {},
           {{"routing_mode", 1}, {"activation_type", 4}, {"n_group", 4}, {"topk_group", 2}},
           {{"routing_mode", 1}, {"norm_topk_prob", 0}, {"io_dtype", 0}, {"precision", "a16"}},
           {{"routing_mode", 2}, {"activation_type", 5}, {"moe_inter_size", 192}}}) {
    core::Node node(small_moe(changes));
    const auto operation = moe_kind().create(node.attributes(), false);
    for (const int64_t tokens : {0, 1, 40}) expect_reference(node, *operation, tokens);
    EXPECT_EQ(operation->tokens_of(node.shapes({3, 5})), 15);
  }
}

TEST(Operation, ThePluginForSm120HasUpAndGateInHalves) {
  for (const int activation : {2, 4, 5}) {
    core::Node node(small_moe({{"activation_type", activation}, {"moe_inter_size", 256}}), true);
    const auto built = geforce_moe_kind().create(node.attributes(), false);
    expect_reference(node, *geforce_moe_kind().create(built->stored(40), true), 40);
  }
}

TEST(Operation, Linear) {
  core::Node node({{"in_features", 192}, {"out_features", 144}});
  const auto built = linear_kind().create(node.attributes(), false);
  for (const int64_t tokens : {1, 40}) {
    expect_reference(node, *linear_kind().create(built->stored(40), true), tokens);
  }
}

// As when a later release needs more workspace than the one that built the engine.
TEST(Operation, KeepsToTheWorkspaceThatTheEngineReserved) {
  core::Node node(small_moe({{"precision", "a16"}}));
  const auto built = moe_kind().create(node.attributes(), false);
  const auto loaded = moe_kind().create(built->stored(7), true);
  EXPECT_LT(loaded->workspace_bytes(40), built->workspace_bytes(10));
  expect_reference(node, *loaded, 40);
  EXPECT_EQ(loaded->stored(0), built->stored(7));
}

TEST(Operation, AnEngineOfTheFirstReleaseStillLoads) {
  core::Node node(small_moe({{"precision", "a16"}}));
  Attributes stored = node.attributes();
  stored["anyfp4_workspace_bytes"] = 1 << 20;
  expect_reference(node, *moe_kind().create(stored, true), 9);
}

// NOLINTBEGIN(concurrency-mt-unsafe)
TEST(Operation, TheEnvironmentsPrecisionWins) {
  const auto precision = [] {
    return moe_kind().create(small_moe(), false)->stored(1)["anyfp4_precision"];
  };
  setenv("ANYFP4_PRECISION", "a16", 1);
  EXPECT_EQ(precision(), Value("a16"));
  unsetenv("ANYFP4_PRECISION");
  EXPECT_EQ(precision(), Value("a4"));
}
// NOLINTEND(concurrency-mt-unsafe)

TEST(Operation, BadAttributesAreNamed) {
  for (const auto& [changes, cause] : std::vector<std::pair<Attributes, const char*>>{
           {{{"top_k", 13}}, "top_k must be 1 to num_experts"},
           {{{"num_experts", 0}}, "num_experts must be positive"},
           {{{"activation_type", 1}}, "activation_type must be"},
           {{{"routing_mode", 3}}, "routing_mode must be"},
           {{{"routing_mode", 1}, {"n_group", 5}}, "5 equal groups"},
           {{{"routing_mode", 1}, {"routed_scaling_factor", 0.0F}}, "must not be 0"},
           {{{"io_dtype", 2}}, "io_dtype must be"},
           {{{"moe_inter_size", 96}}, "96 x 128"},
           {{{"precision", "fp4"}}, "unknown precision 'fp4'"},
           {{{"top_k", 2.0F}}, "'top_k' must be an integer"},
           {{{"expert_count", 2}}, "no attribute 'expert_count'"}}) {
    EXPECT_THAT([given = small_moe(changes)] { moe_kind().create(given, false); },
                ThrowsMessage<std::runtime_error>(HasSubstr(cause)));
  }
  EXPECT_THAT([] { moe_kind().create(small_moe(), true); },
              ThrowsMessage<std::runtime_error>(HasSubstr("built with another plugin")));
}

TEST(Operation, EachInputsShapeIsChecked) {
  const core::Node node(small_moe());
  const auto operation = moe_kind().create(node.attributes(), false);
  for (size_t i = 0; i < operation->inputs().size(); ++i) {
    std::vector<Shape> shapes = node.shapes({4});
    ++shapes[i].back();
    EXPECT_THAT(
        [&] { operation->tokens_of(shapes); },
        ThrowsMessage<std::runtime_error>(HasSubstr(operation->inputs()[i].name + " is [")));
  }
  // An older export has this many, under the same name.
  EXPECT_THAT([&] { operation->tokens_of(std::vector<Shape>(12)); },
              ThrowsMessage<std::runtime_error>(HasSubstr("takes 11 inputs")));
}

}  // namespace
}  // namespace anyfp4::tensorrt
