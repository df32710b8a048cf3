#include "device_test.h"

#include "format/names.h"

namespace anyfp4::core {
namespace {

constexpr int kE4M3One = 0x38;

int code_of(float value) {
  int code = 0;
  while (code < 16 && e2m1_value(code) != value) ++code;
  return code;
}

template <typename T>
T padded(const std::vector<T>& values, int64_t index) {
  return values[std::min(index, std::ssize(values) - 1)];
}

// Not the planner's own rule, so that a wrong refusal fails a test rather than skips it.
bool takes_weights(std::string_view kernel, const Problem& problem) {
  const auto has = [&](const char* part) { return kernel.find(part) != std::string_view::npos; };
  const auto all = [&](Format format, int block) {
    const auto is = [&](const WeightShape& own) {
      return own.format == format && own.block == block;
    };
    return is(problem.first) && (!problem.is_moe() || is(problem.down));
  };
  if (has("_fp8_")) return problem.scale_span <= 11;
  if (has("_tiled_nvfp4_") && problem.scale_span > 13) return false;
  if (has("_nvfp4_")) return all(Format::kNvfp4, 16);
  return !has("_mxfp") || (all(Format::kMxfp4, 32) && problem.scale_span <= 64);
}

// NVFP4 holds 1 only with a scale of a sixth of a power of two.
Weight exact_on_ones(Weight weight) {
  weight.experts[0].input_scale = 1.0F / 96;
  return weight;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(On, DeviceTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

void DeviceTest::SetUp() {
  if (on_gpu() && gpu_backend(-1) == nullptr) GTEST_SKIP() << "needs a GPU";
}

std::vector<Dtype> DeviceTest::dtypes() {
  if (on_gpu()) return {Dtype::kBf16, Dtype::kFp16};
  return {Dtype::kBf16, Dtype::kFp16, Dtype::kFp32};
}

std::vector<Layout> DeviceTest::layouts() {
  if (on_gpu()) return {Layout::kTiled, Layout::kBlackwell};
  return {Layout::kPanel};
}

std::vector<std::string_view> DeviceTest::kernels(Layout layout, Precision precision, bool moe,
                                                  int64_t tokens, int64_t top_k) {
  std::vector<std::string_view> names;
  if (precision == Precision::kA16) names.emplace_back("");
  for (const Kernel& kernel : all_kernels()) {
    if (traits_of(kernel).serves == (moe ? Serves::kLinearOnly : Serves::kMoeOnly)) continue;
    if (!takes_batch(kernel, tokens, top_k)) continue;
    // The CPU's one kernel is the planner's choice.
    if (on_gpu() && kernel.precision() == precision &&
        device_refusal(kernel, layout, backend().device()) == nullptr) {
      names.emplace_back(kernel.name);
    }
  }
  return names;
}

void DeviceTest::for_each_kernel(const LayerSpec& spec, const Inputs& inputs,
                                 const Visitor& visit) {
  for (const Precision precision : {Precision::kA16, Precision::kA8, Precision::kA4}) {
    for (const Layout layout : layouts()) {
      const std::vector names = kernels(layout, precision, spec.down.has_value(), inputs.tokens,
                                        inputs.top_k + spec.shared_pieces());
      if (names.empty()) continue;
      LayerSpec allowing = spec;
      allowing.precision = std::max(spec.precision, precision);
      const Layer layer(allowing, backend(), layout);
      Trial trial(layer, inputs);
      const Call fresh = trial.call();
      for (const std::string_view kernel : names) {
        if (!takes_weights(kernel, layer.problem(1, 1, inputs.dtype))) continue;
        SCOPED_TRACE(fmt::format("kernel '{}', {} layout, {}, {} tokens, {}/{} {}x{}", kernel,
                                 name_of(layout), name_of(inputs.dtype), inputs.tokens,
                                 name_of(spec.parts[0].shape.format), spec.parts[0].shape.block,
                                 spec.parts[0].shape.rows, spec.inputs()));
        trial.call() = fresh;
        trial.call().kernel = kernel;
        trial.poison();
        visit(layer, trial);
        if (HasFailure()) return;
      }
    }
  }
}

std::vector<float> DeviceTest::run(const Layer& layer, const Trial& trial) {
  layer.run(trial.call());
  return trial.output();
}

void DeviceTest::expect_match(Reference& reference, const Layer& layer, const Trial& trial) {
  const Comparison result =
      compare(reference.at(layer.plan(trial.call()).arithmetic), trial.output(reference.sample()));
  EXPECT_EQ(result.wrong, 0) << result.worst_element;
}

void DeviceTest::expect_reference(const LayerSpec& spec, const Inputs& inputs, int64_t most_tokens,
                                  bool (*wanted)(const Kernel&)) {
  Reference reference(spec, inputs, most_tokens);
  int runs = 0;
  for_each_kernel(spec, inputs, [&](const Layer& layer, const Trial& trial) {
    if (wanted != nullptr && !wanted(layer.plan(trial.call()).kernel())) return;
    layer.run(trial.call());
    expect_match(reference, layer, trial);
    ++runs;
  });
  EXPECT_GT(runs, 0);
}

Inputs DeviceTest::repeat(const LayerSpec& spec, const Token& token, int64_t tokens, Dtype dtype) {
  Inputs inputs{.tokens = tokens,
                .dtype = dtype,
                .top_k = std::max<int64_t>(std::ssize(token.ids), 1),
                .expert_map = token.expert_map};
  for (int64_t row = 0; row < tokens; ++row) {
    for (int64_t k = 0; k < spec.inputs(); ++k) inputs.x.push_back(padded(token.x, k));
    inputs.ids.insert(inputs.ids.end(), token.ids.begin(), token.ids.end());
    for (int64_t j = 0; j < std::ssize(token.ids); ++j) {
      inputs.weights.push_back(padded(token.weights, j));
    }
  }
  return inputs;
}

void DeviceTest::expect_values(std::span<const float> actual, int64_t width, Dtype dtype,
                               const std::vector<double>& row) {
  // The expected values are written to seven digits, and an activation is good to about six.
  constexpr double kSlack = 2e-6;
  for (int64_t i = 0; i < std::ssize(actual); ++i) {
    const double value = padded(row, i % width);
    const float below = round_to(dtype, static_cast<float>(value - kSlack * std::abs(value)));
    const float above = round_to(dtype, static_cast<float>(value + kSlack * std::abs(value)));
    if (actual[i] >= below && actual[i] <= above) continue;
    FAIL() << "token " << i / width << ", output " << i % width << " is " << actual[i] << ", not "
           << value;
  }
}

void DeviceTest::expect_rows(const LayerSpec& spec, const Token& token,
                             const std::vector<double>& row) {
  for (const Dtype dtype : token.only ? std::vector{*token.only} : dtypes()) {
    const Inputs one = repeat(spec, token, 1, dtype);
    Reference reference(spec, one);
    const auto check = [&](const Layer& layer, const Trial& trial) {
      const std::vector<float> actual = run(layer, trial);
      const Plan plan = layer.plan(trial.call());
      if (plan.arithmetic == Arithmetic{}) {
        return expect_values(actual, layer.outputs(), dtype, row);
      }
      const Expected& expected = reference.at(plan.arithmetic);
      for (size_t first = 0; first < actual.size(); first += layer.outputs()) {
        const Comparison result =
            compare(expected, std::span(actual).subspan(first, layer.outputs()));
        ASSERT_EQ(result.wrong, 0) << result.worst_element;
      }
    };
    // The most that one rounding costs a block's largest value. No case has much more than one.
    for (const auto& [input, roundoff] :
         {std::pair{InputFormat::kFp8, 1.0 / 16},
          {spec.parts[0].shape.block == 16 ? InputFormat::kNvfp4 : InputFormat::kMxfp4, 1.0 / 5}}) {
      const std::vector<double>& values = reference.at({input}).value;
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        ASSERT_NEAR(values[i], padded(row, i), std::abs(padded(row, i)) * roundoff)
            << name_of(input) << ", output " << i;
      }
    }
    for (const int64_t tokens : kBatches) {
      for_each_kernel(spec, repeat(spec, token, tokens, dtype), check);
    }
  }
}

Weight DeviceTest::made_of(const WeightShape& shape, const Bytes& code, const Bytes& scale) {
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t k = 0; k < shape.columns; k += 2) {
      codes.push_back(code(row, k) | code(row, k + 1) << 4);
      if (k % shape.block == 0) scales.push_back(scale(row, k / shape.block));
    }
  }
  return {.shape = shape,
          .experts = {{.name = "weight",
                       .codes = {random_.keep(std::move(codes)), shape.columns / 2},
                       .scales = {random_.keep(std::move(scales)), shape.columns / shape.block}}}};
}

Weight DeviceTest::flat(int64_t columns, float value, int64_t rows) {
  return exact_on_ones(made_of(
      {Format::kNvfp4, 16, rows, columns}, [&](auto...) { return code_of(value); },
      [](auto...) { return kE4M3One; }));
}

Weight DeviceTest::flat_mxfp4(float value, int scale_byte) {
  return made_of(
      {Format::kMxfp4, 32, 16, 32}, [&](auto...) { return code_of(value); },
      [&](auto...) { return scale_byte; });
}

// Global scales are positive, so a negative one goes into the codes.
Weight DeviceTest::identity(float scale) {
  Weight weight = made_of(
      {Format::kNvfp4, 16, 32, 32},
      [&](int64_t row, int64_t k) { return row == k ? code_of(std::copysign(1.0F, scale)) : 0; },
      [](auto...) { return kE4M3One; });
  weight.experts[0].global_scale = std::abs(scale);
  return exact_on_ones(weight);
}

LayerSpec DeviceTest::probe(ActivationKind kind, float gate, float up) {
  return {.parts = {identity(gate), identity(up)},
          .down = identity(1),
          .moe = {.activation = Activation::of(kind)}};
}

LayerSpec DeviceTest::tagged(int64_t experts, int64_t first) {
  Weight up = identity(1);
  up.experts.resize(experts, up.experts[0]);
  Weight down = up;
  for (int64_t e = 0; e < experts; ++e) {
    down.experts[e].global_scale = static_cast<float>(first + e + 1);
  }
  return {
      .parts = {up}, .down = down, .moe = {.activation = Activation::of(ActivationKind::kRelu2)}};
}

}  // namespace anyfp4::core
