// The public C API and its C++ wrapper, through the shared library.

#include <gmock/gmock.h>

#include <array>
#include <cmath>

#include "anyfp4/anyfp4.hpp"

extern "C" anyfp4_status call_from_c(float* result);

namespace anyfp4 {
namespace {

using testing::Each;
using testing::HasSubstr;

template <typename Action>
void expect_refusal(Action action, const char* cause) {
  EXPECT_THAT(action, testing::ThrowsMessage<Error>(HasSubstr(cause)));
}

class ApiTest : public testing::Test {
 protected:
  // 16 x 16 ones.
  Weight ones() const {
    Weight weight;
    weight.format = "nvfp4";
    weight.rows = weight.columns = 16;
    weight.codes = codes_.data();
    weight.scales = scales_.data();
    return weight;
  }

  static LayerOptions on_cpu() {
    LayerOptions options;
    options.device = "cpu";
    return options;
  }

  Call one_token() {
    Call call;
    call.tokens = 1;
    call.dtype = ANYFP4_FP32;
    call.x = x_.data();
    call.out = out_.data();
    call.workspace = workspace_.data();
    call.workspace_bytes = workspace_.size();
    return call;
  }

  const std::vector<float>& out() const { return out_; }

 private:
  std::vector<uint8_t> codes_ = std::vector<uint8_t>(128, 0x22);
  std::vector<uint8_t> scales_ = std::vector<uint8_t>(16, 0x38);
  std::vector<float> x_ = std::vector<float>(16, 1);
  std::vector<float> out_ = std::vector<float>(16, -1);
  std::vector<uint8_t> workspace_ = std::vector<uint8_t>(4096);
};

TEST_F(ApiTest, CallableFromC) {
  float result = 0;
  ASSERT_EQ(call_from_c(&result), ANYFP4_OK) << anyfp4_last_error();
  EXPECT_EQ(result, 4);
}

TEST_F(ApiTest, RunsAndDescribesAnMoeLayer) {
  MoeOptions options;
  options.activation = "relu2";
  const Layer layer = Layer::moe(nullptr, ones(), ones(), options, on_cpu());
  const int64_t id = 0;
  const float weight = 0.5;
  Call call = one_token();
  call.top_k = 1;
  call.expert_ids = &id;
  call.ids_dtype = ANYFP4_INT64;
  call.expert_weights = &weight;
  call.weights_dtype = ANYFP4_FP32;
  layer.run(call);
  EXPECT_THAT(out(), Each(2048));
  EXPECT_EQ(layer.info().experts, 1);
  EXPECT_STREQ(layer.info().device, "cpu");
  EXPECT_THAT(layer.plan(call), HasSubstr(R"("kernel":"cpu_simd")"));
}

TEST_F(ApiTest, FindsARoutersLogits) {
  const std::array<float, 8> x = {1, 2, 3, 4, 5, 6, 7, 8};
  std::array<float, 16> weight = {1, 0, 0, 0, 0, 0, 0, -1, 0, 0, 2};
  std::array<float, 2> logits{};
  LogitsCall call;
  call.device = "cpu";
  call.tokens = 1;
  call.experts = 2;
  call.inputs = 8;
  call.x = x.data();
  call.weight = weight.data();
  call.logits = logits.data();
  call.dtype = call.logits_dtype = ANYFP4_FP32;
  router_logits(call);
  EXPECT_THAT(logits, testing::ElementsAre(-7, 6));

  call.logits = &weight.back();
  expect_refusal([&] { router_logits(call); }, "logits must not overlap");
  call.x_stride = 7;
  expect_refusal([&] { router_logits(call); }, "x_stride is 7");
  call.logits_dtype = ANYFP4_BF16;
  expect_refusal([&] { router_logits(call); }, "FP32 or have the dtype of x");
}

TEST_F(ApiTest, RoutesWithTheDefaults) {
  const std::array<float, 4> logits = {0, std::log(3.0F), -1, 0};
  std::array<int32_t, 2> ids{};
  std::array<float, 2> weights{};
  RouteCall call;
  call.device = "cpu";
  call.tokens = 1;
  call.experts = 4;
  call.top_k = 2;
  call.logits = logits.data();
  call.logits_dtype = ANYFP4_FP32;
  call.expert_ids = ids.data();
  call.expert_weights = weights.data();
  route(call);
  EXPECT_THAT(ids, testing::ElementsAre(1, 0));
  EXPECT_THAT(weights, testing::ElementsAre(testing::FloatEq(0.75), testing::FloatEq(0.25)));

  const uint8_t mark = 1;
  call.padding = &mark;
  route(call);
  EXPECT_THAT(ids, Each(-1));
  EXPECT_THAT(weights, Each(0));

  call.expert_weights = reinterpret_cast<float*>(ids.data());
  expect_refusal([&] { route(call); }, "must not overlap");
  call.logits = nullptr;
  expect_refusal([&] { route(call); }, "logits must not be null");
}

TEST_F(ApiTest, StructsMayBeOlderOrNewerThanTheLibrary) {
  Weight older = ones();
  older.size = offsetof(anyfp4_weight, bias);
  const std::vector<float> unseen(16, 100);
  older.bias = unseen.data();
  const Layer layer = Layer::linear({older}, on_cpu());

  struct {
    Call call;
    int64_t added;
  } newer{one_token(), 0};
  newer.call.size = sizeof(newer);
  layer.run(newer.call);
  EXPECT_THAT(out(), Each(16));
  newer.added = 1;
  expect_refusal([&] { layer.run(newer.call); }, "sets a field that");
  newer.call.size = 0;
  expect_refusal([&] { layer.run(newer.call); }, "set it to the struct's sizeof");
}

TEST_F(ApiTest, BadWeightsAreRefusedWithTheCause) {
  const auto refused = [&](auto change, const char* cause) {
    Weight weight = ones();
    change(weight);
    expect_refusal([&] { Layer::linear({weight}, on_cpu()); }, cause);
  };
  const float zero = 0;
  refused([](Weight& w) { w.format = "int4"; }, "unknown format 'int4'");
  refused([](Weight& w) { w.format = "mxfp4"; }, "not whole scale blocks of 32");
  refused([](Weight& w) { w.block = 8; }, "blocks of 16 or 32");
  refused([](Weight& w) { w.rows = INT64_MAX; }, "too large");
  refused([](Weight& w) { w.experts = -1; }, "experts must be");
  refused([](Weight& w) { w.scales = nullptr; }, "scales must not be null");
  refused([&](Weight& w) { w.global_scale = &zero; }, "finite and positive");
  expect_refusal([&] { Layer::linear({}, on_cpu()); }, "at least one weight");
  expect_refusal([&] { Layer::moe(nullptr, ones(), ones(), {}, on_cpu()); }, "needs a gate");
}

TEST_F(ApiTest, BadCallsAreRefusedAndWriteNothing) {
  const Layer layer = Layer::linear({ones()}, on_cpu());
  const auto refused = [&](auto change, const char* cause) {
    Call call = one_token();
    change(call);
    expect_refusal([&] { layer.run(call); }, cause);
  };
  refused([](Call& c) { c.x = nullptr; }, "x must not be null");
  refused([](Call& c) { c.x = c.out; }, "must not overlap");
  refused([](Call& c) { c.x_stride = 8; }, "x_stride is 8");
  refused([](Call& c) { c.tokens = -1; }, "must not be negative");
  refused([](Call& c) { c.tokens = INT64_MAX; }, "more than a call's limit");
  refused([](Call& c) { c.workspace_bytes = 1; }, "this call needs");
  refused([](Call& c) { c.dtype = ANYFP4_INT32; }, "floating point");
  refused([](Call& c) { c.dtype = 99; }, "unknown dtype");
  refused([](Call& c) { c.kernel = "fastest"; }, "unknown kernel 'fastest'");
  refused([](Call& c) { c.kernel = "sm80_scalar"; }, "it runs on a GPU");
  EXPECT_EQ(anyfp4_layer_run(nullptr, nullptr), ANYFP4_INVALID_ARGUMENT);
  EXPECT_THAT(out(), Each(-1));
}

}  // namespace
}  // namespace anyfp4
