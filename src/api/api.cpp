// The functions of the C API. They keep exceptions on this side.

#include <new>

#include "api/structs.h"
#include "checkpoint/checkpoint.h"
#include "model/plan.h"
#include "plan/explain.h"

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
thread_local Weight last_weight;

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
  spec.batch_invariant = options.batch_invariant != 0;
  spec.atomic_sum = options.atomic_sum != 0;
  const auto layout = parse_optional<Layout>("layout", options.layout);
  const Backend& backend = find_backend(text_or_empty(options.device));
  const auto make = [&] { return Layer(spec, backend, layout, to_allocator(options, backend)); };
  if (source == nullptr) return make();
  Layer layer = source->load(make);
  if (backend.device().integrated) source->release_files_of(spec);
  return layer;
}

template <typename T>
const T& element(const std::vector<T>& all, size_t index, const char* what) {
  require(index < all.size(), "the index is {}, but the layer has {} {}", index, all.size(), what);
  return all[index];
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

anyfp4_status anyfp4_activated_create(const anyfp4_weight* gate, const anyfp4_weight* up,
                                      const anyfp4_moe_options* activation,
                                      const anyfp4_layer_options* options, anyfp4_layer** layer) {
  return creating(layer, "layer", [&] {
    require(to_shared(activation).empty(), "a shared expert is for MoE layers");
    return make_layer(
        {.parts = to_gate_and_up(gate, up), .moe = to_moe_options(activation), .activates = true},
        options);
  });
}

anyfp4_status anyfp4_moe_create(const anyfp4_weight* gate, const anyfp4_weight* up,
                                const anyfp4_weight* down, const anyfp4_moe_options* moe_options,
                                const anyfp4_layer_options* options, anyfp4_layer** layer) {
  return creating(layer, "layer", [&] {
    LayerSpec spec{.down = to_weight(down, "down"), .moe = to_moe_options(moe_options)};
    spec.parts = to_gate_and_up(gate, up);
    spec.shared = to_shared(moe_options);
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
    require(to_shared(moe_options).empty(), "weights in place can't have a shared expert");
    const InPlaceSpec spec{
        .inputs = sizes.inputs,
        .outputs = sizes.outputs,
        .experts = sizes.experts,
        .in_halves = sizes.in_halves != 0,
        .moe = to_moe_options(moe_options),
        .precision =
            parse_optional<Precision>("precision", given.precision).value_or(Precision::kA16),
        .workspace_limit = given.workspace_limit,
        .batch_invariant = given.batch_invariant != 0,
        .atomic_sum = given.atomic_sum != 0};
    return Layer(spec, find_backend(text_or_empty(given.device)));
  });
}

void anyfp4_layer_destroy(anyfp4_layer* layer) { delete layer; }

anyfp4_status anyfp4_layer_get_info(const anyfp4_layer* layer, anyfp4_layer_info* info) {
  return guarded([&] {
    const Layer& own = non_null(layer, "layer")->layer;
    const Problem problem = own.problem(0, 1, Dtype::kBf16);
    write_struct(non_null(info, "info"), "anyfp4_layer_info",
                 {.device = own.backend().name().c_str(),
                  .precision = name_of(problem.precision),
                  .layout = name_of(problem.layout),
                  .inputs = own.inputs(),
                  .outputs = own.outputs(),
                  .experts = problem.experts - problem.shared,
                  .packed_bytes = own.packed_bytes(),
                  .workspace_limit = own.workspace_limit(),
                  .storage_count = own.storage().arrays().size(),
                  .weight_count = own.storage().parts().size(),
                  .batch_invariant = problem.batch_invariant ? 1 : 0,
                  .activates = problem.activates ? 1 : 0,
                  .shared_rows = problem.shared,
                  .expert_width = problem.down.columns,
                  .first_rows = problem.first.rows,
                  .atomic_sum = problem.atomic_sum ? 1 : 0});
  });
}

anyfp4_status anyfp4_layer_get_moe_options(const anyfp4_layer* layer, anyfp4_moe_options* options) {
  return guarded([&] {
    const Layer& own = non_null(layer, "layer")->layer;
    const Problem problem = own.problem(0, 1, Dtype::kBf16);
    require(problem.is_moe() || problem.activates, "this is not an MoE layer, or an activated one");
    write_struct(options, "anyfp4_moe_options", from_moe_options(own.moe_options()));
  });
}

anyfp4_status anyfp4_layer_get_storage(const anyfp4_layer* layer, size_t index,
                                       anyfp4_storage* storage) {
  return guarded([&] {
    const Storage& own = non_null(layer, "layer")->layer.storage();
    const Storage::Array& array = element(own.arrays(), index, "arrays of storage");
    write_struct(storage, "anyfp4_storage",
                 {.data = array.memory.get(), .rows = own.rows(), .row_bytes = array.row_bytes});
  });
}

anyfp4_status anyfp4_layer_rebind(const anyfp4_layer* layer, void* const* arrays, size_t count,
                                  anyfp4_layer** rebound) {
  return creating(rebound, "rebound", [&] {
    return non_null(layer, "layer")
        ->layer.rebound({count > 0 ? non_null(arrays, "arrays") : arrays, count});
  });
}

anyfp4_status anyfp4_layer_get_weight_info(const anyfp4_layer* layer, size_t index,
                                           anyfp4_weight_info* info) {
  return guarded([&] {
    const Storage& own = non_null(layer, "layer")->layer.storage();
    const Storage::Part& part = element(own.parts(), index, "weights");
    const Extras extras = own.extras_of(index);
    write_struct(info, "anyfp4_weight_info",
                 {.format = name_of(part.shape.format),
                  .experts = own.experts_of(part),
                  .rows = part.shape.rows,
                  .columns = part.shape.columns,
                  .block = part.shape.block,
                  .high_nibble_first = part.high_nibble_first ? 1 : 0,
                  .has_input_scale = extras.input_scale ? 1 : 0,
                  .has_input_scale_fp8 = extras.input_scale_fp8 ? 1 : 0,
                  .has_pre_quant_scale = extras.pre_quant_scale ? 1 : 0,
                  .has_bias = extras.bias ? 1 : 0});
  });
}

anyfp4_status anyfp4_layer_unpack(const anyfp4_layer* layer, size_t index,
                                  const anyfp4_weight_arrays* arrays) {
  return guarded([&] {
    const Storage& own = non_null(layer, "layer")->layer.storage();
    element(own.parts(), index, "weights");
    const auto to = read_struct(non_null(arrays, "arrays"), "anyfp4_weight_arrays");
    own.unpack(index,
               {static_cast<uint8_t*>(to.codes), static_cast<uint8_t*>(to.scales), to.global_scale,
                to.input_scale, to.input_scale_fp8, to.pre_quant_scale, to.bias});
  });
}

anyfp4_status anyfp4_layer_workspace_bytes(const anyfp4_layer* layer, int64_t tokens, int64_t top_k,
                                           size_t* bytes) {
  return guarded([&] {
    *non_null(bytes, "bytes") = non_null(layer, "layer")->layer.workspace_bytes(tokens, top_k);
  });
}

anyfp4_status anyfp4_layer_call_workspace_bytes(const anyfp4_layer* layer, const anyfp4_call* call,
                                                size_t* bytes) {
  return guarded([&] {
    *non_null(bytes, "bytes") = non_null(layer, "layer")->layer.workspace_bytes(to_call(call));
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

anyfp4_status anyfp4_router_logits(const anyfp4_logits_call* call) {
  return guarded([&] {
    const anyfp4_logits_call given = read_struct(non_null(call, "call"), "anyfp4_logits_call");
    find_logits(to_logits(given), find_backend(text_or_empty(given.device)),
                {given.stream, given.no_dependent_launch == 0});
  });
}

anyfp4_status anyfp4_route(const anyfp4_route_call* call) {
  return guarded([&] {
    const anyfp4_route_call given = read_struct(non_null(call, "call"), "anyfp4_route_call");
    route(to_route(given), find_backend(text_or_empty(given.device)),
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

anyfp4_status anyfp4_checkpoint_contents(const anyfp4_checkpoint* checkpoint, const char** json) {
  return guarded(
      [&] { return_json(non_null(checkpoint, "checkpoint")->checkpoint.contents(), json); });
}

anyfp4_status anyfp4_list_tensors(const char* folder, const char** json) {
  return guarded([&] {
    const Tensors tensors(non_null(folder, "folder"));
    return_json({{"files", tensors.by_file([](const Tensor&) { return true; })},
                 {"fp4", holds_fp4(tensors)}},
                json);
  });
}

anyfp4_status anyfp4_checkpoint_weight(const anyfp4_checkpoint* checkpoint, const char* name,
                                       anyfp4_weight* weight) {
  return guarded([&] {
    last_weight = non_null(checkpoint, "checkpoint")->checkpoint.weight(non_null(name, "name"));
    write_struct(weight, "anyfp4_weight", view_of(last_weight));
  });
}

anyfp4_status anyfp4_checkpoint_dequantize(const anyfp4_checkpoint* checkpoint, const char* name,
                                           int32_t dtype, void* out) {
  return guarded([&] {
    non_null(checkpoint, "checkpoint")
        ->checkpoint.dequantize(non_null(name, "name"), to_dtype(dtype), non_null(out, "out"));
  });
}

anyfp4_status anyfp4_describe_declaration(const char* config, const char* module,
                                          const char** json) {
  return guarded([&] {
    return_json(describe_declaration(Config::of_text(non_null(config, "config")),
                                     non_null(module, "module")),
                json);
  });
}

anyfp4_status anyfp4_plan_model(const char* folder, const anyfp4_plan_options* options,
                                const char** json) {
  return guarded([&] {
    const anyfp4_plan_options given = read_struct(options, "anyfp4_plan_options");
    ModelPlanOptions own{.precision = parse_optional<Precision>("precision", given.precision),
                         .tensor_parallel = given.tensor_parallel != 0 ? given.tensor_parallel : 1,
                         .expert_parallel = given.expert_parallel != 0 ? given.expert_parallel : 1};
    if (given.tokens != 0) own.tokens = {given.tokens};
    const Device device =
        given.gpu != nullptr ? describe_device(given.gpu) : *find_backend("").tuned_device();
    return_json(plan_model(non_null(folder, "folder"), device, own), json);
  });
}
