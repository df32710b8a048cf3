// The fixture of the kernel suite. A test runs once for the CPU and once for the GPU, and its
// helpers go through every kernel, layout and dtype there. Test names carry the hazard's label.
// With ANYFP4_TWIN set, the GPU's kernels are those of the one that it stands in for.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>

#include "harness/trial.h"

namespace anyfp4::core {

// On either side of where the planner changes kernel, and past any tile.
constexpr std::array<int64_t, 4> kBatches = {1, 9, 64, 1000};

inline constexpr std::array kFormats = {WeightShape{Format::kNvfp4, 16},
                                        WeightShape{Format::kNvfp4, 32},
                                        WeightShape{Format::kMxfp4, 32}};

inline WeightShape sized(WeightShape format, int64_t rows, int64_t columns) {
  return {format.format, format.block, rows, columns};
}

inline bool is_named(const Kernel& kernel, std::string_view part) {
  return std::string_view(kernel.name).find(part) != std::string_view::npos;
}

inline bool is_persistent_on_blackwell(const Kernel& kernel) {
  return is_named(kernel, "sm120_tiled") || is_named(kernel, "sm100_tmem");
}

// Whether its family takes such a batch. Other refusals must not pass a kernel over unnoticed.
inline bool takes_batch(const Kernel& kernel, int64_t tokens, int64_t top_k) {
  return kernel.family->refusal(kernel, {.tokens = tokens, .top_k = top_k}) ==
         kernel.family->refusal(kernel, {.tokens = 1});
}

// One token, which expect_rows() repeats.
struct Token {
  std::vector<float> x = {1};  // padded with its last value
  std::vector<int64_t> ids;
  std::vector<float> weights;
  std::vector<int32_t> expert_map;
  std::optional<Dtype> only;
};

class DeviceTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override;

  static bool on_gpu() { return GetParam() != std::string_view("cpu"); }
  static const Backend& backend() { return find_backend(GetParam()); }
  static std::vector<Dtype> dtypes();
  static std::vector<Layout> layouts();

  // The planner's choice (""), and then each kernel that makes use of that precision, that the
  // device runs and that is meant for such a layer and batch.
  static std::vector<std::string_view> kernels(Layout layout, Precision precision, bool moe,
                                               int64_t tokens, int64_t top_k);

  using Visitor = std::function<void(const Layer&, Trial&)>;

  // Gives `visit` a fresh trial for each layout and kernel. It has not run yet. Kernels of
  // fewer bits get a copy of the layer that allows them, if they take its format and its scales.
  static void for_each_kernel(const LayerSpec& spec, const Inputs& inputs, const Visitor& visit);

  static std::vector<float> run(const Layer& layer, const Trial& trial);

  // Of a trial that has run.
  static void expect_match(Reference& reference, const Layer& layer, const Trial& trial);

  // Compares every element of up to `most_tokens` tokens, for all kernels or those `wanted`.
  static void expect_reference(const LayerSpec& spec, const Inputs& inputs,
                               int64_t most_tokens = INT64_MAX,
                               bool (*wanted)(const Kernel&) = nullptr);

  // At every batch size and dtype, each row must be `row` (padded with its last value), to one
  // rounding of the output. With fewer bits it must match the reference, which must be near `row`.
  static void expect_rows(const LayerSpec& spec, const Token& token,
                          const std::vector<double>& row);

  static Inputs repeat(const LayerSpec& spec, const Token& token, int64_t tokens, Dtype dtype);
  static void expect_values(std::span<const float> actual, int64_t width, Dtype dtype,
                            const std::vector<double>& row);

  // Layers whose results can be worked out by hand. Unless said: NVFP4, and every scale is 1.

  // `code(row, column)` gives E2M1 codes, and `scale(row, block)` scale bytes.
  using Bytes = std::function<int(int64_t, int64_t)>;
  Weight made_of(const WeightShape& shape, const Bytes& code, const Bytes& scale);

  // Every weight has the same value.
  Weight flat(int64_t columns, float value, int64_t rows = 16);
  Weight flat_mxfp4(float value, int scale_byte);

  // A gated expert of three identity matrices. On ones, it returns activation(gate, up).
  LayerSpec probe(ActivationKind kind, float gate, float up);

  // ReLU^2 experts of identity matrices. On ones, expert e returns first + e + 1.
  LayerSpec tagged(int64_t experts, int64_t first = 0);

  Synthetic& random() { return random_; }

 private:
  Weight identity(float scale);

  Synthetic random_;
};

}  // namespace anyfp4::core
