#include "format/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>

#include "format/numbers.h"
#include "format/reference_quantized.h"

namespace anyfp4::core {
namespace {

// One FP32 operation that truncates, as tensor cores do.
constexpr double kFp32Step = 0x1p-23;

constexpr double kEpilogueSteps = 32;

// Fast exponentials lose about |z| steps, and exp(z) leaves FP32's range at |z| = 88.
constexpr double kActivationError = 256 * kFp32Step;

// Half a unit in the last place, at least that of the subnormals.
double rounding_error(Dtype dtype, double magnitude) {
  if (dtype == Dtype::kFp32) return std::max(magnitude * 0x1p-24, 0x1p-149);
  return dtype == Dtype::kBf16 ? std::max(magnitude * 0x1p-8, 0x1p-134)
                               : std::max(magnitude * 0x1p-11, 0x1p-25);
}

// A GEMM's input is a value of `dtype`. Rounding it here too means that it differs from a
// kernel's only where the error so far can reach the next value.
Bounded as_input(Dtype dtype, Bounded exact, double multiplier) {
  const auto rounded = [&](double value) -> double {
    return round_to(dtype, static_cast<float>(value * multiplier));
  };
  const double value = rounded(exact.value);
  return {value, std::max(std::abs(rounded(exact.value + exact.error) - value),
                          std::abs(rounded(exact.value - exact.error) - value))};
}

double pre_quant_scale(const Matrix& matrix, int64_t column) {
  return matrix.pre_quant_scale.empty() ? 1 : matrix.pre_quant_scale[column];
}

Bounded dot(std::span<const double> weights, std::span<const Bounded> x) {
  double sum = 0;
  double magnitude = 0;
  double inherited = 0;
  double inherited_squares = 0;
#pragma omp simd reduction(+ : sum, magnitude, inherited, inherited_squares)
  for (size_t k = 0; k < weights.size(); ++k) {
    const double product = weights[k] * x[k].value;
    const double spread = std::abs(weights[k]) * x[k].error;
    sum += product;
    magnitude += std::abs(product);
    inherited += spread;
    inherited_squares += spread * spread;
  }
  // Kernels sum a block of 16 or 32 at a time, and then the blocks.
  const double steps = static_cast<double>(weights.size()) / 8 + kEpilogueSteps;
  // Errors in the input are independent, so over many terms the worst case is far too generous.
  // By Hoeffding's inequality, eight times their norm is exceeded with probability 3e-14.
  return {sum,
          steps * kFp32Step * magnitude + std::min(inherited, 8 * std::sqrt(inherited_squares))};
}

// A GEMM's input: row i stands for values[i] x factors[i].
struct Rows {
  std::vector<Values> values;
  std::vector<double> factors;
  Arithmetic arithmetic;

  // `row` holds values of the call's dtype.
  void append(Values row, double factor, float static_scale) {
    factors.push_back(factor * quantize_activations(row, arithmetic.input, static_scale));
    values.push_back(std::move(row));
  }
};

// Returns [tokens, rows].
Values project(const Weight& weight, int64_t expert, const Rows& x) {
  const int64_t rows = weight.shape.rows;
  const int64_t tokens = std::ssize(x.values);
  const std::vector<float>& biases = weight.experts[expert].bias;
  const bool fp8 = x.arithmetic.input == InputFormat::kFp8;
  Values y(tokens * rows);
#pragma omp parallel if (rows * weight.shape.columns * tokens > 100000)
  {
    std::vector<double> weights(weight.shape.columns);
#pragma omp for
    for (int64_t row = 0; row < rows; ++row) {
      dequantize_row(weight, expert, row, weights);
      const double row_factor = fp8 ? quantize_weights(weight, expert, row, weights) : 1;
      const double bias = biases.empty() ? 0 : biases[row];
      for (int64_t token = 0; token < tokens; ++token) {
        Bounded sum = dot(weights, x.values[token]);
        if (fp8) sum.error += fp8_accumulation_error(weights, x.values[token]);
        const double factor = row_factor * x.factors[token];
        sum = {sum.value * factor + bias,
               sum.error * std::abs(factor) + kEpilogueSteps * kFp32Step * std::abs(bias)};
        y[token * rows + row] = x.arithmetic.bf16_sums ? as_input(Dtype::kBf16, sum, 1) : sum;
      }
    }
  }
  return y;
}

Values input_row(const LayerSpec& spec, Dtype dtype, std::span<const float> x, int64_t token) {
  const Matrix& matrix = spec.parts.front().experts.front();
  Values row(spec.inputs());
  for (int64_t k = 0; k < spec.inputs(); ++k) {
    row[k] = as_input(dtype, {x[token * spec.inputs() + k], 0}, pre_quant_scale(matrix, k));
  }
  return row;
}

Bounded activate(const Activation& activation, Bounded gate, Bounded up) {
  const double value = reference_activation(activation, gate.value, up.value);
  double error = 0;
  for (const double g : {gate.value - gate.error, gate.value + gate.error}) {
    for (const double u : {up.value - up.error, up.value + up.error}) {
      error = std::max(error, std::abs(reference_activation(activation, g, u) - value));
    }
  }
  // Below FP32's least normal number a fast sigmoid is zero.
  const double underflow = 0x1p-126 * std::abs(gate.value) * (std::abs(up.value) + 1);
  return {value, error + kActivationError * std::abs(value) + underflow};
}

Values project_and_activate(const LayerSpec& spec, int64_t expert, const Rows& inputs) {
  Values y = project(spec.parts.back(), expert, inputs);
  const Values gate =
      spec.parts.size() == 2 ? project(spec.parts.front(), expert, inputs) : Values(y.size());
  for (size_t i = 0; i < y.size(); ++i) y[i] = activate(spec.moe.activation, gate[i], y[i]);
  return y;
}

// `scale` is the static one of the down GEMM's input.
Values run_expert(const LayerSpec& spec, Dtype dtype, int64_t expert, const Rows& inputs,
                  float scale) {
  const Weight& down = spec.down.value();
  const Values activated = project_and_activate(spec, expert, inputs);
  Rows hidden{.arithmetic = inputs.arithmetic};
  for (int64_t first = 0; first < std::ssize(activated); first += down.shape.columns) {
    Values row(down.shape.columns);
    for (int64_t k = 0; k < down.shape.columns; ++k) {
      row[k] = as_input(dtype, activated[first + k], pre_quant_scale(down.experts[expert], k));
    }
    hidden.append(std::move(row), 1, scale);
  }
  Values outputs = project(down, expert, hidden);
  if (has_bf16_partials(inputs.arithmetic, dtype) && !inputs.arithmetic.atomic_sum) {
    for (Bounded& y : outputs) y = as_input(Dtype::kBf16, y, 1);
  }
  return outputs;
}

// One element of an MoE's output.
class WeightedSum {
 public:
  void add(Bounded term) {
    total_.value += term.value;
    total_.error += term.error;
    above_ += std::max(term.value, 0.0);
    below_ += std::max(-term.value, 0.0);
    ++terms_;
  }

  Bounded in_fp32() const {
    return {total_.value, total_.error + (terms_ + 2) * kFp32Step * (above_ + below_)};
  }

  // Each term is rounded, and so is each addition but the first. Whatever their order, a running
  // sum lies between that of the negative terms and that of the positive ones. The last rounding is
  // the output's.
  Bounded in_bf16() const {
    Bounded sum = in_fp32();
    sum.error += rounding_error(Dtype::kBf16, above_ + below_ + sum.error) +
                 terms_ * rounding_error(Dtype::kBf16, 0);
    for (int added = 2; added < terms_; ++added) {
      sum.error += rounding_error(Dtype::kBf16, std::max(above_, below_) + sum.error);
    }
    return sum;
  }

 private:
  Bounded total_;
  double above_ = 0;
  double below_ = 0;
  int terms_ = 0;
};

Expected as_output(Dtype dtype, const Values& values) {
  Expected expected;
  for (const Bounded& y : values) {
    expected.value.push_back(y.value);
    expected.tolerance.push_back(y.error + rounding_error(dtype, std::abs(y.value) + y.error));
  }
  return expected;
}

}  // namespace

void dequantize_row(const Weight& weight, int64_t expert, int64_t row, std::span<double> out) {
  static constexpr std::array<double, 16> kValues = {0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                                     -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Matrix& matrix = weight.experts[expert];
  const int block = weight.shape.block;
  const int even_shift = weight.high_nibble_first ? 4 : 0;
  for (int64_t first = 0; first < weight.shape.columns; first += block) {
    const double scale = double{matrix.global_scale} *
                         scale_value(weight.shape.format, matrix.scales.at(row, first / block));
    for (int64_t k = first; k < first + block; k += 2) {
      const uint8_t byte = matrix.codes.at(row, k / 2);
      out[k] = kValues[byte >> even_shift & 15] * scale;
      out[k + 1] = kValues[byte >> (4 - even_shift) & 15] * scale;
    }
  }
}

double reference_activation(const Activation& activation, double gate, double up) {
  const auto sigmoid = [](double z) { return 1 / (1 + std::exp(-z)); };
  const double limit = activation.limit;
  const double g = std::min(gate, limit);
  const double u = std::clamp(up, -limit, limit);
  switch (activation.kind) {
    case ActivationKind::kSwiglu:
    case ActivationKind::kSwigluClamped:
      return g * sigmoid(activation.alpha * g) * u;
    case ActivationKind::kSwigluStep:
      return std::min(gate * sigmoid(gate), limit) * u;
    case ActivationKind::kGptOss:
      return g * sigmoid(activation.alpha * g) * (u + 1);
    case ActivationKind::kGeglu:
      // (1 + tanh z) / 2 is written as a sigmoid because the sum cancels for negative z.
      return g * sigmoid(2 * std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g)) * u;
    case ActivationKind::kSitu:
      return activation.beta * std::tanh(gate / activation.beta) * sigmoid(gate) *
             activation.linear_beta * std::tanh(up / activation.linear_beta);
    case ActivationKind::kRelu2:
      break;
  }
  return std::max(up, 0.0) * std::max(up, 0.0);
}

Expected reference_linear(const LayerSpec& spec, Dtype dtype, Arithmetic arithmetic,
                          std::span<const float> x) {
  const int64_t tokens = std::ssize(x) / spec.inputs();
  const int64_t outputs = spec.outputs();
  Rows inputs{.arithmetic = arithmetic};
  for (int64_t token = 0; token < tokens; ++token) {
    inputs.append(input_row(spec, dtype, x, token), 1, static_scale(spec.parts, arithmetic.input));
  }
  if (spec.activates) return as_output(dtype, project_and_activate(spec, 0, inputs));

  Values y(tokens * outputs);
  int64_t first = 0;
  for (const Weight& part : spec.parts) {
    const Values part_y = project(part, 0, inputs);
    const int64_t rows = part.shape.rows;
    for (int64_t token = 0; token < tokens; ++token) {
      std::copy_n(&part_y[token * rows], rows, &y[token * outputs + first]);
    }
    first += rows;
  }
  return as_output(dtype, y);
}

Expected reference_moe(const LayerSpec& spec, Dtype dtype, Arithmetic arithmetic,
                       std::span<const float> x, std::span<const int64_t> experts,
                       std::span<const float> weights, std::span<const float> shared_weights) {
  const int64_t hidden = spec.inputs();
  const int64_t tokens = std::ssize(x) / hidden;
  if (tokens == 0) return {};
  const int64_t top_k = std::ssize(experts) / tokens;

  std::map<int64_t, std::vector<int64_t>> slots_of_expert;
  for (int64_t slot = 0; slot < std::ssize(experts); ++slot) {
    if (experts[slot] >= 0 && experts[slot] < std::ssize(spec.parts.front().experts)) {
      slots_of_expert[experts[slot]].push_back(slot);
    }
  }

  const std::span shared(spec.shared);
  const size_t shared_parts = shared.empty() ? 0 : shared.size() - 1;
  const float scale = std::max(static_scale(spec.parts, arithmetic.input),
                               static_scale(shared.first(shared_parts), arithmetic.input));
  const float down_scale = std::max(static_scale({&spec.down.value(), 1}, arithmetic.input),
                                    static_scale(shared.subspan(shared_parts), arithmetic.input));
  const bool on_input = spec.moe.weights_on_input;
  std::vector<WeightedSum> sums(tokens * hidden);
  const auto add = [&](int64_t token, double factor, const Bounded* row) {
    for (int64_t i = 0; i < hidden; ++i) {
      sums[token * hidden + i].add({factor * row[i].value, std::abs(factor) * row[i].error});
    }
  };
  for (const auto& [expert, slots] : slots_of_expert) {
    Rows inputs{.arithmetic = arithmetic};
    for (const int64_t slot : slots) {
      inputs.append(input_row(spec, dtype, x, slot / top_k), on_input ? weights[slot] : 1, scale);
    }
    const Values outputs = run_expert(spec, dtype, expert, inputs, down_scale);
    for (int64_t i = 0; i < std::ssize(slots); ++i) {
      const double weight = on_input ? 1 : weights[slots[i]];
      add(slots[i] / top_k, spec.moe.routed_scale * weight, &outputs[i * hidden]);
    }
  }
  for (int64_t index = 0; index < spec.shared_pieces(); ++index) {
    LayerSpec piece{.down = shared_piece(spec, shared_parts, index), .moe = spec.moe};
    for (size_t i = 0; i < shared_parts; ++i) piece.parts.push_back(shared_piece(spec, i, index));
    Rows inputs{.arithmetic = arithmetic};
    for (int64_t token = 0; token < tokens; ++token) {
      inputs.append(input_row(spec, dtype, x, token), 1, scale);
    }
    const Values outputs = run_expert(piece, dtype, 0, inputs, down_scale);
    for (int64_t token = 0; token < tokens; ++token) {
      add(token, shared_weights.empty() ? 1 : shared_weights[token], &outputs[token * hidden]);
    }
  }
  Values y;
  y.reserve(sums.size());
  for (const WeightedSum& sum : sums) {
    y.push_back(arithmetic.atomic_sum ? sum.in_bf16() : sum.in_fp32());
  }
  return as_output(dtype, y);
}

}  // namespace anyfp4::core
