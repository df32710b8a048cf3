// The C API: reads the caller's structs, and keeps exceptions on this side.

#include <algorithm>
#include <cstring>
#include <new>

#include "anyfp4/anyfp4.h"
#include "checkpoint/checkpoint.h"
#include "plan/explain.h"
#include "plan/model.h"

using namespace anyfp4::core;  // NOLINT(google-build-using-namespace)

struct anyfp4_layer {  // NOLINT(readability-identifier-naming)
  Layer layer;
};

struct anyfp4_checkpoint {  // NOLINT(readability-identifier-naming)
  Checkpoint checkpoint;
};

namespace {

thread_local std::string last_error;
thread_local std::string last_text;

template <typename Action>
anyfp4_status guarded(Action action) noexcept {
  const auto report = [](anyfp4_status status, const char* message) {
    try {
      last_error = message;
    } catch (const std::bad_alloc&) {
      last_error.clear();
    }
    return status;
  };
  try {
    action();
    return ANYFP4_OK;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    return report(ANYFP4_BAD_CHECKPOINT, error.what());
  } catch (const std::bad_alloc&) {
    return report(ANYFP4_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(ANYFP4_INTERNAL_ERROR, error.what());
  }
}

template <typename T>
T* non_null(T* pointer, const char* name) {
  require(pointer != nullptr, "{} must not be null", name);
  return pointer;
}

// A caller built against an older header passes a shorter struct, and gets the defaults for the
// rest. One built against a newer header may pass a longer one, if it uses nothing that we lack.
template <typename T>
T read_struct(const T* given, const char* name) {
  T result{};
  if (given == nullptr) return result;
  require(given->size >= sizeof(size_t) && given->size <= 4096,
          "{}.size is {}; set it to the struct's sizeof", name, given->size);
  std::memcpy(&result, given, std::min(given->size, sizeof(T)));
  const auto* bytes = reinterpret_cast<const uint8_t*>(given);
  require(std::all_of(bytes + std::min(given->size, sizeof(T)), bytes + given->size,
                      [](uint8_t byte) { return byte == 0; }),
          "{} sets a field that anyfp4 " ANYFP4_VERSION " doesn't have", name);
  return result;
}

std::string_view text_or_empty(const char* text) { return text != nullptr ? text : ""; }

template <typename Enum>
std::optional<Enum> parse_optional(const char* what, const char* text) {
  if (text == nullptr) return {};
  return parse<Enum>(what, text);
}

Dtype to_dtype(int32_t value) {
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
    const auto bytes = [&](const void* data, const char* what, int64_t width) {
      return ByteMatrix{
          static_cast<const uint8_t*>(non_null(data, what)) + expert * shape.rows * width, width};
    };
    const auto scalar = [&](const float* values, float otherwise) {
      return values != nullptr ? values[expert] : otherwise;
    };
    const auto vector = [&](const float* values, int64_t count) {
      if (values == nullptr) return std::vector<float>();
      return std::vector<float>(values + expert * count, values + (expert + 1) * count);
    };
    weight.experts.push_back({.name = experts > 1 ? fmt::format("{}[{}]", name, expert) : name,
                              .codes = bytes(given.codes, "codes", shape.columns / 2),
                              .scales = bytes(given.scales, "scales", shape.columns / shape.block),
                              .global_scale = scalar(given.global_scale, 1),
                              .input_scale = scalar(given.input_scale, 0),
                              .input_scale_fp8 = scalar(given.input_scale_fp8, 0),
                              .pre_quant_scale = vector(given.pre_quant_scale, shape.columns),
                              .bias = vector(given.bias, shape.rows)});
  }
  return weight;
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
  const bool swiglu = kind <= ActivationKind::kGptOss;
  set("alpha", options.activation.alpha, given.alpha, swiglu);
  set("limit", options.activation.limit, given.limit, swiglu);
  set("beta", options.activation.beta, given.beta, kind == ActivationKind::kSitu);
  set("linear_beta", options.activation.linear_beta, given.linear_beta,
      kind == ActivationKind::kSitu);
  return options;
}

// A call that fails leaves its handle null.
template <typename Handle, typename Make>
anyfp4_status creating(Handle** handle, const char* name, Make make) {
  return guarded([&] {
    *non_null(handle, name) = nullptr;
    *handle = new Handle{make()};
  });
}

Layer make_layer(LayerSpec spec, const anyfp4_layer_options* pointer,
                 const Checkpoint* source = nullptr) {
  const anyfp4_layer_options options = read_struct(pointer, "anyfp4_layer_options");
  spec.precision =
      parse_optional<Precision>("precision", options.precision).value_or(spec.precision);
  spec.workspace_limit = options.workspace_limit;
  const auto layout = parse_optional<Layout>("layout", options.layout);
  const Backend& backend = find_backend(text_or_empty(options.device));
  return source != nullptr ? source->load(spec, backend, layout) : Layer(spec, backend, layout);
}

std::optional<InPlaceWeight> to_in_place_weight(const anyfp4_in_place_weight* pointer) {
  if (pointer == nullptr) return {};
  const anyfp4_in_place_weight given = read_struct(pointer, "anyfp4_in_place_weight");
  return InPlaceWeight{given.codes, given.scales, given.global_scale};
}

Call to_call(const anyfp4_call* pointer) {
  const anyfp4_call given = read_struct(non_null(pointer, "call"), "anyfp4_call");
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
                      .top_k = static_cast<int>(given.top_k)},
          .workspace = given.workspace,
          .workspace_bytes = given.workspace_bytes,
          .queue = {given.stream, given.no_dependent_launch == 0},
          .kernel = text_or_empty(given.kernel),
          .weight = to_in_place_weight(given.weight),
          .down_weight = to_in_place_weight(given.down_weight)};
}

void return_json(const Report& report, const char** json) {
  last_text = dump(report);
  *non_null(json, "json") = last_text.c_str();
}

}  // namespace

const char* anyfp4_version() { return ANYFP4_VERSION; }

const char* anyfp4_last_error() { return last_error.c_str(); }

anyfp4_status anyfp4_linear_create(const anyfp4_weight* const* weights, size_t count,
                                   const anyfp4_layer_options* options, anyfp4_layer** layer) {
  return creating(layer, "layer", [&] {
    LayerSpec spec;
    for (size_t i = 0; i < count; ++i) {
      spec.parts.push_back(to_weight(non_null(weights, "weights")[i],
                                     count > 1 ? fmt::format("weight {}", i) : "weight"));
    }
    return make_layer(std::move(spec), options);
  });
}

anyfp4_status anyfp4_moe_create(const anyfp4_weight* gate, const anyfp4_weight* up,
                                const anyfp4_weight* down, const anyfp4_moe_options* moe_options,
                                const anyfp4_layer_options* options, anyfp4_layer** layer) {
  return creating(layer, "layer", [&] {
    LayerSpec spec{.down = to_weight(down, "down"), .moe = to_moe_options(moe_options)};
    if (gate != nullptr) spec.parts.push_back(to_weight(gate, "gate"));
    spec.parts.push_back(to_weight(up, "up"));
    return make_layer(std::move(spec), options);
  });
}

anyfp4_status anyfp4_in_place_create(const anyfp4_in_place_shape* shape,
                                     const anyfp4_moe_options* moe_options,
                                     const anyfp4_layer_options* options, anyfp4_layer** layer) {
  return creating(layer, "layer", [&] {
    const auto sizes = read_struct(non_null(shape, "shape"), "anyfp4_in_place_shape");
    const auto given = read_struct(options, "anyfp4_layer_options");
    require(given.layout == nullptr, "weights that are read in place have only one layout");
    const InPlaceSpec spec{
        .inputs = sizes.inputs,
        .outputs = sizes.outputs,
        .experts = sizes.experts,
        .moe = to_moe_options(moe_options),
        .precision =
            parse_optional<Precision>("precision", given.precision).value_or(Precision::kA16),
        .workspace_limit = given.workspace_limit};
    return Layer(spec, find_backend(text_or_empty(given.device)));
  });
}

void anyfp4_layer_destroy(anyfp4_layer* layer) { delete layer; }

anyfp4_status anyfp4_layer_get_info(const anyfp4_layer* layer, anyfp4_layer_info* info) {
  return guarded([&] {
    const Layer& own = non_null(layer, "layer")->layer;
    require(non_null(info, "info")->size >= sizeof(size_t),
            "anyfp4_layer_info.size is {}; set it to the struct's sizeof", info->size);
    const Problem problem = own.problem(0, 1, Dtype::kBf16);
    const anyfp4_layer_info result{.size = info->size,
                                   .device = own.backend().name().c_str(),
                                   .precision = name_of(problem.precision),
                                   .layout = name_of(problem.layout),
                                   .inputs = own.inputs(),
                                   .outputs = own.outputs(),
                                   .experts = problem.experts,
                                   .packed_bytes = own.packed_bytes()};
    std::memcpy(info, &result, std::min(info->size, sizeof(result)));
  });
}

anyfp4_status anyfp4_layer_workspace_bytes(const anyfp4_layer* layer, int64_t tokens, int64_t top_k,
                                           size_t* bytes) {
  return guarded([&] {
    *non_null(bytes, "bytes") = non_null(layer, "layer")->layer.workspace_bytes(tokens, top_k);
  });
}

anyfp4_status anyfp4_layer_run(const anyfp4_layer* layer, const anyfp4_call* call) {
  return guarded([&] { non_null(layer, "layer")->layer.run(to_call(call)); });
}

anyfp4_status anyfp4_layer_plan(const anyfp4_layer* layer, const anyfp4_call* call,
                                const char** json) {
  return guarded([&] {
    const Layer& own = non_null(layer, "layer")->layer;
    const Call given = to_call(call);
    const Problem piece = own.piece(given);
    Report report = explain(piece, own.device(), given.kernel);
    if (piece.tokens < given.tokens) {
      report["tokens"] = given.tokens;
      report["notes"].push_back(
          fmt::format("runs in pieces of {} token(s), to keep to workspace_limit", piece.tokens));
    }
    report["workspace_bytes"] = own.workspace_bytes(given.tokens, given.routing.top_k);
    return_json(report, json);
  });
}

anyfp4_status anyfp4_route(const anyfp4_route_call* call) {
  return guarded([&] {
    const anyfp4_route_call given = read_struct(non_null(call, "call"), "anyfp4_route_call");
    const int groups = given.groups != 0 ? given.groups : 1;
    route({.logits = given.logits,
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
           .ids = given.expert_ids,
           .weights = given.expert_weights},
          find_backend(text_or_empty(given.device)),
          {given.stream, given.no_dependent_launch == 0});
  });
}

anyfp4_status anyfp4_checkpoint_open(const char* folder, anyfp4_checkpoint** checkpoint) {
  return creating(checkpoint, "checkpoint", [&] { return Checkpoint(non_null(folder, "folder")); });
}

void anyfp4_checkpoint_close(anyfp4_checkpoint* checkpoint) { delete checkpoint; }

anyfp4_status anyfp4_checkpoint_describe(const anyfp4_checkpoint* checkpoint, const char** json) {
  return guarded([&] {
    const Checkpoint& own = non_null(checkpoint, "checkpoint")->checkpoint;
    Report layers = Report::array();
    for (const LayerInfo& layer : own.layers()) layers.push_back(describe(layer));
    return_json({{"dialect", own.dialect()}, {"layers", layers}}, json);
  });
}

anyfp4_status anyfp4_checkpoint_linear(const anyfp4_checkpoint* checkpoint,
                                       const char* const* names, size_t count,
                                       const anyfp4_layer_options* options, anyfp4_layer** layer) {
  return creating(layer, "layer", [&] {
    const Checkpoint& own = non_null(checkpoint, "checkpoint")->checkpoint;
    std::vector<std::string> modules;
    for (size_t i = 0; i < count; ++i) {
      modules.emplace_back(non_null(non_null(names, "names")[i], "a name"));
    }
    return make_layer(own.linear(modules), options, &own);
  });
}

anyfp4_status anyfp4_checkpoint_moe(const anyfp4_checkpoint* checkpoint, const char* name,
                                    const anyfp4_layer_options* options, anyfp4_layer** layer) {
  return creating(layer, "layer", [&] {
    const Checkpoint& own = non_null(checkpoint, "checkpoint")->checkpoint;
    return make_layer(own.moe(non_null(name, "name")), options, &own);
  });
}

anyfp4_status anyfp4_plan_model(const char* folder, const anyfp4_plan_options* options,
                                const char** json) {
  return guarded([&] {
    const anyfp4_plan_options given = read_struct(options, "anyfp4_plan_options");
    ModelPlanOptions own{.precision = parse_optional<Precision>("precision", given.precision),
                         .tensor_parallel = given.tensor_parallel != 0 ? given.tensor_parallel : 1};
    if (given.tokens != 0) own.tokens = {given.tokens};
    const Device device =
        given.gpu != nullptr ? describe_device(given.gpu) : *find_backend("").tuned_device();
    return_json(plan_model(non_null(folder, "folder"), device, own), json);
  });
}
