#include "format/weight.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "format/names.h"

namespace anyfp4::core {
namespace {

void validate_vector(const std::vector<float>& values, int64_t size, const std::string& name,
                     const char* what) {
  require(values.empty() || std::ssize(values) == size, "{}: {} has {} values, not {}", name, what,
          values.size(), size);
  require(std::all_of(values.begin(), values.end(), [](float v) { return std::isfinite(v); }),
          "{}: {} holds a NaN or an infinity", name, what);
}

void validate_weight(const Weight& weight) {
  require(!weight.experts.empty(), "a weight needs at least one matrix");
  validate(weight.shape, weight.experts.front().name);
  for (const Matrix& matrix : weight.experts) {
    require(matrix.codes.data != nullptr && matrix.scales.data != nullptr,
            "{}: codes and scales must not be null", matrix.name);
    require(std::isfinite(matrix.global_scale) && matrix.global_scale > 0,
            "{}: the global scale must be finite and positive, not {}", matrix.name,
            matrix.global_scale);
    validate_vector(matrix.bias, weight.shape.rows, matrix.name, "bias");
    validate_vector(matrix.pre_quant_scale, weight.shape.columns, matrix.name, "pre_quant_scale");
  }
}

void validate_format(const Weight& first, const Weight& part) {
  require(part.shape.format == first.shape.format && part.shape.block == first.shape.block,
          "{} ({}, block {}) can't be fused with {} ({}, block {})", part.experts.front().name,
          name_of(part.shape.format), part.shape.block, first.experts.front().name,
          name_of(first.shape.format), first.shape.block);
}

// The parts of a layer become one GEMM, so they must agree on all that concerns its input.
void validate_fusion(const Weight& first, const Weight& part) {
  validate_format(first, part);
  const Matrix& leader = first.experts.front();
  const std::string& name = part.experts.front().name;
  require(part.shape.columns == first.shape.columns, "{} has {} inputs, but {} has {}", name,
          part.shape.columns, leader.name, first.shape.columns);
  for (const Matrix& matrix : part.experts) {
    require(matrix.pre_quant_scale == leader.pre_quant_scale,
            "{} and {} read the same input, so their pre_quant_scale must be the same", matrix.name,
            leader.name);
  }
}

void validate_gate(size_t parts, const Activation& activation) {
  require(parts == (activation.gated() ? 2U : 1U), "activation '{}' {} gate weight",
          name_of(activation.kind), activation.gated() ? "needs a" : "takes no");
}

void validate_activated(const LayerSpec& spec) {
  require(spec.parts.size() <= 2, "an activation takes a gate and an up weight, not {} weights",
          spec.parts.size());
  validate_gate(spec.parts.size(), spec.moe.activation);
  validate(spec.moe);
  require(!spec.moe.weights_on_input && spec.moe.routed_scale == 1,
          "weights_on_input and routed_scale are for MoE layers");
  const int64_t gate_rows = spec.parts.front().shape.rows;
  const int64_t up_rows = spec.parts.back().shape.rows;
  require(gate_rows == up_rows, "the gate has {} outputs, but up has {}", gate_rows, up_rows);
}

void validate_mlp(std::span<const Weight> parts, const Weight& down, const Activation& activation) {
  validate_weight(down);
  validate_gate(parts.size(), activation);
  const std::string& down_name = down.experts.front().name;
  for (const Weight& part : parts) {
    const std::string& name = part.experts.front().name;
    require(part.experts.size() == down.experts.size(), "{} has {} experts, but {} has {}", name,
            part.experts.size(), down_name, down.experts.size());
    require(part.shape.rows == down.shape.columns && part.shape.columns == down.shape.rows,
            "{0} is {1}x{2}, so {3} must be {2}x{1}, not {4}x{5}", name, part.shape.rows,
            part.shape.columns, down_name, down.shape.rows, down.shape.columns);
  }
}

// It goes through the same GEMMs as the routed experts.
void validate_shared(const LayerSpec& spec, const Weight& routed_down) {
  const auto parts = std::span(spec.shared).first(spec.shared.size() - 1);
  const Weight& down = spec.shared.back();
  for (const Weight& part : parts) {
    validate_weight(part);
    validate_fusion(spec.parts.front(), part);
  }
  validate_mlp(parts, down, spec.moe.activation);
  validate_format(routed_down, down);
  require(down.experts.size() == 1, "shared experts are one MLP of any width, not a stack of {}",
          down.experts.size());
}

}  // namespace

int64_t LayerSpec::outputs() const {
  if (down) return down->shape.rows;
  if (activates) return parts.back().shape.rows;
  int64_t rows = 0;
  for (const Weight& part : parts) rows += part.shape.rows;
  return rows;
}

int64_t LayerSpec::shared_pieces() const {
  return shared.empty() || !down ? 0 : ceil_div(shared.back().shape.columns, down->shape.columns);
}

Weight shared_piece(const LayerSpec& spec, size_t part, int64_t piece) {
  const int64_t width = spec.parts.front().shape.rows;
  const int64_t first = piece * width;
  const int64_t count = std::min(width, spec.shared.back().shape.columns - first);
  const auto cut = [&](std::vector<float>& values) {
    if (!values.empty()) values = {values.begin() + first, values.begin() + first + count};
  };
  Weight weight = spec.shared[part];
  Matrix& matrix = weight.experts.front();
  if (part + 1 < spec.shared.size()) {
    weight.shape.rows = count;
    matrix.codes.data = &matrix.codes.at(first, 0);
    matrix.scales.data = &matrix.scales.at(first, 0);
    cut(matrix.bias);
  } else {
    weight.shape.columns = count;
    matrix.codes.data = &matrix.codes.at(0, first / 2);
    matrix.scales.data = &matrix.scales.at(0, first / weight.shape.block);
    cut(matrix.pre_quant_scale);
    if (piece > 0) matrix.bias.clear();
  }
  return weight;
}

// Its reciprocal must be a normal number too.
float usable_scale(std::optional<float> scale) {
  return scale >= 0x1p-126F && scale <= 0x1p126F ? *scale : 0;
}

float static_scale(std::span<const Weight> parts, InputFormat input) {
  float scale = 0;
  for (const Weight& part : parts) {
    for (const Matrix& matrix : part.experts) {
      const bool fp8 = input == InputFormat::kFp8;
      scale = std::max(scale, usable_scale(fp8 ? matrix.input_scale_fp8 : matrix.input_scale));
    }
  }
  return scale;
}

void validate(const WeightShape& shape, const std::string& name) {
  const bool nvfp4 = shape.format == Format::kNvfp4;
  require(shape.block == 32 || (nvfp4 && shape.block == 16),
          "{}: {} has scale blocks of {}, not {}", name, name_of(shape.format),
          nvfp4 ? "16 or 32" : "32", shape.block);
  require(std::min(shape.rows, shape.columns) > 0 &&
              std::max(shape.rows, shape.columns) <= kMaxDimension / 2,
          "{}: the shape {}x{} is empty or too large", name, shape.rows, shape.columns);
  require(shape.columns % shape.block == 0, "{}: {} inputs are not whole scale blocks of {}", name,
          shape.columns, shape.block);
}

void validate_experts(int64_t experts, const std::string& name) {
  require(experts >= 0 && experts <= kMaxExperts, "{}: experts must be 0 to {}, not {}", name,
          kMaxExperts, experts);
}

void validate(const MoeOptions& options) {
  const Activation& activation = options.activation;
  for (const float constant : {activation.alpha, activation.beta, activation.linear_beta}) {
    require(std::isfinite(constant) && constant > 0,
            "the activation's constants must be finite and positive, not {}", constant);
  }
  require(activation.limit > 0, "the activation's limit must be positive, not {}",
          activation.limit);
  require(std::isfinite(options.routed_scale), "routed_scale must be finite");
}

void validate(const LayerSpec& spec) {
  require(!spec.parts.empty(), "a layer needs at least one weight");
  for (const Weight& part : spec.parts) {
    validate_weight(part);
    validate_fusion(spec.parts.front(), part);
    require(spec.down || part.experts.size() == 1,
            "{}: a linear layer takes one matrix, not {} experts", part.experts.front().name,
            part.experts.size());
  }
  require(spec.outputs() <= kMaxDimension, "{} outputs are too many", spec.outputs());
  if (spec.activates) validate_activated(spec);
  if (!spec.down) return;
  validate_mlp(spec.parts, *spec.down, spec.moe.activation);
  validate(spec.moe);
  if (!spec.shared.empty()) validate_shared(spec, *spec.down);
}

}  // namespace anyfp4::core
