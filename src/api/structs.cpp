#include "api/structs.h"

namespace anyfp4::core {
namespace {

bool is_swiglu(ActivationKind kind) { return kind <= ActivationKind::kGptOss; }
bool has_limit(ActivationKind kind) {
  return is_swiglu(kind) || kind == ActivationKind::kSwigluStep;
}

std::optional<InPlaceWeight> to_in_place_weight(const anyfp4_in_place_weight* pointer) {
  if (pointer == nullptr) return {};
  const anyfp4_in_place_weight given = read_struct(pointer, "anyfp4_in_place_weight");
  return InPlaceWeight{given.codes, given.scales, given.global_scale};
}

}  // namespace

Dtype to_dtype(int64_t value) {
  require(value >= ANYFP4_BF16 && value <= ANYFP4_INT64, "unknown dtype {}", value);
  return static_cast<Dtype>(value);
}

Weight to_weight(const anyfp4_weight* pointer, const std::string& name) {
  const anyfp4_weight given = read_struct(non_null(pointer, name.c_str()), "anyfp4_weight");
  const auto format = parse<Format>("format", text_or_empty(given.format));
  const WeightShape shape{format, given.block != 0 ? given.block : usual_block(format), given.rows,
                          given.columns};
  validate(shape, name);
  validate_experts(given.experts, name);
  const int64_t experts = std::max<int64_t>(given.experts, 1);
  require(shape.stored_bytes() <= INT64_MAX / experts, "{}: its size overflows", name);

  Weight weight{.shape = shape, .high_nibble_first = given.high_nibble_first != 0};
  for (int64_t expert = 0; expert < experts; ++expert) {
    const auto bytes = [&](const void* data, const char* what, int64_t width, int64_t row_stride,
                           int64_t expert_stride) {
      require(given.transposed == 0 || given.transposed == 1,
              "{}: to pack it, transposed must be 0 or 1, not {}", name, given.transposed);
      const int64_t run = given.transposed != 0 ? shape.rows : width;
      const int64_t runs = given.transposed != 0 ? width : shape.rows;
      if (row_stride == 0) row_stride = run;
      require(row_stride >= run && row_stride <= kMaxDimension && expert_stride >= 0 &&
                  std::max(expert_stride, runs * row_stride) <= INT64_MAX / 2 / experts,
              "{}: the strides of its {} are negative, too large or shorter than a row", name,
              what);
      if (expert_stride == 0) expert_stride = runs * row_stride;
      const auto* first =
          static_cast<const uint8_t*>(non_null(data, what)) + expert * expert_stride;
      return given.transposed != 0 ? ByteMatrix{first, 1, row_stride}
                                   : ByteMatrix{first, row_stride};
    };
    const auto scalar = [&](const float* values) {
      return values != nullptr ? std::optional(values[expert]) : std::nullopt;
    };
    const auto vector = [&](const float* values, int64_t count) {
      if (values == nullptr) return std::vector<float>();
      return std::vector<float>(values + expert * count, values + (expert + 1) * count);
    };
    weight.experts.push_back({.name = experts > 1 ? fmt::format("{}[{}]", name, expert) : name,
                              .codes = bytes(given.codes, "codes", shape.columns / 2,
                                             given.codes_row_stride, given.codes_expert_stride),
                              .scales = bytes(given.scales, "scales", shape.columns / shape.block,
                                              given.scales_row_stride, given.scales_expert_stride),
                              .global_scale = scalar(given.global_scale).value_or(1),
                              .input_scale = scalar(given.input_scale),
                              .input_scale_fp8 = scalar(given.input_scale_fp8),
                              .pre_quant_scale = vector(given.pre_quant_scale, shape.columns),
                              .bias = vector(given.bias, shape.rows)});
  }
  return weight;
}

std::vector<Weight> to_gate_and_up(const anyfp4_weight* gate, const anyfp4_weight* up,
                                   const std::string& prefix) {
  std::vector<Weight> parts;
  if (gate != nullptr) parts.push_back(to_weight(gate, prefix + "gate"));
  parts.push_back(to_weight(up, prefix + "up"));
  return parts;
}

std::vector<Weight> to_shared(const anyfp4_moe_options* pointer) {
  const anyfp4_moe_options given = read_struct(pointer, "anyfp4_moe_options");
  if (given.shared_gate == nullptr && given.shared_up == nullptr && given.shared_down == nullptr) {
    return {};
  }
  std::vector<Weight> parts = to_gate_and_up(given.shared_gate, given.shared_up, "shared ");
  parts.push_back(to_weight(given.shared_down, "shared down"));
  return parts;
}

anyfp4_weight view_of(const Weight& weight) {
  const Matrix& matrix = weight.experts.front();
  const auto scalar = [](const std::optional<float>& own) { return own ? &*own : nullptr; };
  const auto vector = [](const std::vector<float>& own) {
    return own.empty() ? nullptr : own.data();
  };
  const bool transposed = matrix.codes.column_stride != 1;
  const auto stride = transposed ? &ByteMatrix::column_stride : &ByteMatrix::row_stride;
  return {.format = name_of(weight.shape.format),
          .experts = 1,
          .rows = weight.shape.rows,
          .columns = weight.shape.columns,
          .block = weight.shape.block,
          .codes = matrix.codes.data,
          .scales = matrix.scales.data,
          .global_scale = &matrix.global_scale,
          .input_scale = scalar(matrix.input_scale),
          .input_scale_fp8 = scalar(matrix.input_scale_fp8),
          .pre_quant_scale = vector(matrix.pre_quant_scale),
          .bias = vector(matrix.bias),
          .codes_row_stride = matrix.codes.*stride,
          .scales_row_stride = matrix.scales.*stride,
          .transposed = transposed ? matrix.codes.row_stride : 0};
}

MoeOptions to_moe_options(const anyfp4_moe_options* pointer) {
  const anyfp4_moe_options given = read_struct(pointer, "anyfp4_moe_options");
  const auto kind = parse_optional<ActivationKind>("activation", given.activation)
                        .value_or(ActivationKind::kSwiglu);
  MoeOptions options{.activation = Activation::of(kind),
                     .weights_on_input = given.weights_on_input != 0,
                     .routed_scale = given.routed_scale != 0 ? given.routed_scale : 1};
  const auto set = [&](const char* name, float& constant, float value, bool applies) {
    if (value == 0) return;
    require(applies, "activation '{}' has no {}", name_of(kind), name);
    constant = value;
  };
  const bool swiglu = is_swiglu(kind);
  set("alpha", options.activation.alpha, given.alpha, swiglu);
  set("limit", options.activation.limit, given.limit, has_limit(kind));
  set("beta", options.activation.beta, given.beta, kind == ActivationKind::kSitu);
  set("linear_beta", options.activation.linear_beta, given.linear_beta,
      kind == ActivationKind::kSitu);
  options.activation = options.activation.limited_to(options.activation.limit);
  return options;
}

anyfp4_moe_options from_moe_options(const MoeOptions& options) {
  const Activation& activation = options.activation;
  const bool swiglu = is_swiglu(activation.kind);
  const bool situ = activation.kind == ActivationKind::kSitu;
  return {.activation = name_of(activation.kind),
          .alpha = swiglu ? activation.alpha : 0,
          .limit = has_limit(activation.kind) ? activation.limit : 0,
          .beta = situ ? activation.beta : 0,
          .linear_beta = situ ? activation.linear_beta : 0,
          .routed_scale = options.routed_scale,
          .weights_on_input = options.weights_on_input ? 1 : 0};
}

Allocator to_allocator(const anyfp4_layer_options& options, const Backend& backend) {
  if (options.allocate == nullptr) return {};
  return [options, &backend](int64_t rows, size_t row_bytes) {
    void* data =
        options.allocate(options.allocate_context, backend.name().c_str(), rows, row_bytes);
    if (data == nullptr) {
      fail(ANYFP4_OUT_OF_MEMORY, "the allocator gave no memory for {} x {} bytes", rows, row_bytes);
    }
    return Memory(Memory(), static_cast<uint8_t*>(data));  // It owns nothing.
  };
}

LogitsStep to_logits(const anyfp4_logits_call& given) {
  return {.x = given.x,
          .x_stride = given.x_stride,
          .weight = given.weight,
          .bias = given.bias,
          .dtype = to_dtype(given.dtype),
          .tokens = given.tokens,
          .experts = given.experts,
          .inputs = given.inputs,
          .logits = given.logits,
          .logits_dtype = to_dtype(given.logits_dtype)};
}

RouteStep to_route(const anyfp4_route_call& given) {
  const int groups = given.groups != 0 ? given.groups : 1;
  return {.logits = given.logits,
          .stride = given.logits_stride,
          .dtype = to_dtype(given.logits_dtype),
          .tokens = given.tokens,
          .experts = given.experts,
          .top_k = given.top_k,
          .scoring = parse_optional<Scoring>("scoring", given.scoring).value_or(Scoring::kSoftmax),
          .normalize = given.no_normalize == 0,
          .scale = given.scale != 0 ? given.scale : 1,
          .logit_bias = given.logit_bias,
          .correction_bias = given.correction_bias,
          .expert_scale = given.expert_scale,
          .groups = groups,
          .top_groups = given.top_groups != 0 ? given.top_groups : groups,
          .padding = given.padding,
          .ids = given.expert_ids,
          .weights = given.expert_weights};
}

Call to_call(const anyfp4_call* pointer) {
  anyfp4_call given = read_struct(non_null(pointer, "call"), "anyfp4_call");
  std::optional<RouteStep> route;
  if (given.route != nullptr) {
    route = to_route(read_struct(given.route, "anyfp4_route_call"));
    route->tokens = given.tokens;
    given.top_k = route->top_k;
    given.expert_ids = route->ids;
    given.expert_weights = route->weights;
    given.ids_dtype = ANYFP4_INT32;
    given.weights_dtype = ANYFP4_FP32;
  }
  require(given.top_k >= 0 && given.top_k <= kMaxDimension, "top_k must be 1 to {}, not {}",
          kMaxDimension, given.top_k);
  return {.tokens = given.tokens,
          .dtype = to_dtype(given.dtype),
          .x = given.x,
          .x_stride = given.x_stride,
          .out = given.out,
          .out_stride = given.out_stride,
          .routing = {.ids = given.expert_ids,
                      .weights = given.expert_weights,
                      .expert_map = given.expert_map,
                      .expert_map_size = given.expert_map_size,
                      .ids_dtype = to_dtype(given.ids_dtype),
                      .weights_dtype = to_dtype(given.weights_dtype),
                      .top_k = static_cast<int>(given.top_k),
                      .shared_weights_dtype = to_dtype(given.shared_weights_dtype),
                      .shared_weights = given.shared_weights},
          .workspace = given.workspace,
          .workspace_bytes = given.workspace_bytes,
          .queue = {given.stream, given.no_dependent_launch == 0},
          .kernel = text_or_empty(given.kernel),
          .weight = to_in_place_weight(given.weight),
          .down_weight = to_in_place_weight(given.down_weight),
          .route = route,
          .adapter = {given.addend, given.intermediate}};
}

}  // namespace anyfp4::core
