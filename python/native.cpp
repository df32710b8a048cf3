// Binds the C++ wrapper. Arrays arrive as addresses: the package has checked them, and keeps them
// alive.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "anyfp4/anyfp4.hpp"
#include "eager.h"

namespace nb = nanobind;

namespace anyfp4 {
namespace {

using Text = std::optional<std::string>;
using Address = uintptr_t;

using Strides = std::array<int64_t, 4>;

// These mirror the named tuples of _arguments.py.
using WeightFields = std::tuple<std::string, int64_t, int64_t, int64_t, int32_t, bool, Address,
                                Address, Address, Address, Address, Address, Address, Strides>;
using OptionFields = std::tuple<Text, Text, Text, size_t, bool, bool>;
using MoeFields = std::tuple<std::string, float, float, float, float, float, bool>;
using RowFields = std::tuple<Address, int64_t>;
using RouteFields = std::tuple<std::string, int64_t, int32_t, int32_t, Address, int64_t, int32_t,
                               std::string, bool, float, Address, Address, Address, int32_t,
                               int32_t, Address, Address, Address, Address>;
using LogitsFields = std::tuple<std::string, int64_t, int32_t, int32_t, Address, int64_t, Address,
                                Address, Address, int32_t, int32_t, Address>;
using RoutingFields = std::tuple<int64_t, Address, int32_t, Address, int32_t, Address, int64_t,
                                 Address, int32_t, Address, Address, std::optional<RouteFields>>;
using MlpFields = std::tuple<std::optional<WeightFields>, WeightFields, WeightFields>;

const char* c_text(const Text& text) { return text ? text->c_str() : nullptr; }

template <typename T>
const T* pointer_to(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

template <typename T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Each of these results points into its argument.
Weight to_weight(const WeightFields& fields) {
  const auto& [format, experts, rows, columns, block, high_nibble_first, codes, scales,
               global_scale, input_scale, input_scale_fp8, pre_quant_scale, bias, strides] = fields;
  Weight weight;
  weight.format = format.c_str();
  weight.experts = experts;
  weight.rows = rows;
  weight.columns = columns;
  weight.block = block;
  weight.high_nibble_first = high_nibble_first ? 1 : 0;
  weight.codes = at(codes);
  weight.scales = at(scales);
  weight.global_scale = at<float>(global_scale);
  weight.input_scale = at<float>(input_scale);
  weight.input_scale_fp8 = at<float>(input_scale_fp8);
  weight.pre_quant_scale = at<float>(pre_quant_scale);
  weight.bias = at<float>(bias);
  weight.codes_expert_stride = strides[0];
  weight.codes_row_stride = strides[1];
  weight.scales_expert_stride = strides[2];
  weight.scales_row_stride = strides[3];
  return weight;
}

MoeOptions to_moe_options(const MoeFields& fields) {
  MoeOptions options;
  std::tie(std::ignore, options.alpha, options.limit, options.beta, options.linear_beta,
           options.routed_scale, options.weights_on_input) = fields;
  options.activation = std::get<0>(fields).c_str();
  return options;
}

struct Mlp {
  explicit Mlp(const MlpFields& fields)
      : up(to_weight(std::get<1>(fields))), down(to_weight(std::get<2>(fields))) {
    if (const auto& given = std::get<0>(fields)) gate = to_weight(*given);
  }

  std::optional<Weight> gate;
  Weight up;
  Weight down;
};

RouteCall to_route_call(const RouteFields& fields) {
  const auto& [device, tokens, experts, top_k, logits, stride, dtype, scoring, normalize, scale,
               logit_bias, correction_bias, expert_scale, groups, top_groups, padding, ids, weights,
               stream] = fields;
  RouteCall call;
  call.device = device.c_str();
  call.tokens = tokens;
  call.experts = experts;
  call.top_k = top_k;
  call.logits = at(logits);
  call.logits_stride = stride;
  call.logits_dtype = dtype;
  call.scoring = scoring.c_str();
  call.no_normalize = normalize ? 0 : 1;
  call.scale = scale;
  call.logit_bias = at<float>(logit_bias);
  call.correction_bias = at<float>(correction_bias);
  call.expert_scale = at<float>(expert_scale);
  call.groups = groups;
  call.top_groups = top_groups;
  call.padding = at<uint8_t>(padding);
  call.expert_ids = at<int32_t>(ids);
  call.expert_weights = at<float>(weights);
  call.stream = at(stream);
  return call;
}

void find_logits(const LogitsFields& fields) {
  const auto& [device, tokens, experts, inputs, x, stride, weight, bias, logits, dtype,
               logits_dtype, stream] = fields;
  LogitsCall call;
  call.device = device.c_str();
  call.tokens = tokens;
  call.experts = experts;
  call.inputs = inputs;
  call.x = at(x);
  call.x_stride = stride;
  call.weight = at(weight);
  call.bias = at(bias);
  call.logits = at(logits);
  call.dtype = dtype;
  call.logits_dtype = logits_dtype;
  call.stream = at(stream);
  router_logits(call);
}

// Calls `make` with the options, and without the GIL. `allocate` is None, or a function of a
// device, rows and a row's bytes that returns an address.
template <typename Make>
Layer make_layer(const OptionFields& fields, nb::handle allocate, Make make) {
  const auto& [device, precision, layout, workspace_limit, batch_invariant, atomic_sum] = fields;
  LayerOptions options;
  options.device = c_text(device);
  options.precision = c_text(precision);
  options.layout = c_text(layout);
  options.workspace_limit = workspace_limit;
  options.batch_invariant = batch_invariant ? 1 : 0;
  options.atomic_sum = atomic_sum ? 1 : 0;

  // An exception mustn't cross the C API.
  struct Context {
    nb::handle allocate;
    std::exception_ptr raised;
  } context{allocate};
  options.allocate_context = &context;
  if (!allocate.is_none()) {
    options.allocate = [](void* given, const char* where, int64_t rows, size_t bytes) -> void* {
      auto* own = static_cast<Context*>(given);
      const nb::gil_scoped_acquire locked;
      try {
        return at(nb::cast<Address>(own->allocate(where, rows, bytes)));
      } catch (...) {
        own->raised = std::current_exception();
        return nullptr;
      }
    };
  }
  try {
    const nb::gil_scoped_release unlocked;
    return make(options);
  } catch (const Error&) {
    if (context.raised) std::rethrow_exception(context.raised);
    throw;
  }
}

Layer make_linear(const std::vector<WeightFields>& parts, const OptionFields& options,
                  nb::handle allocate) {
  std::vector<Weight> weights(parts.size());
  std::transform(parts.begin(), parts.end(), weights.begin(), to_weight);
  return make_layer(options, allocate,
                    [&](const auto& own) { return Layer::linear(weights, own); });
}

Layer make_activated(const std::optional<WeightFields>& gate, const WeightFields& up,
                     const MoeFields& activation, const OptionFields& options,
                     nb::handle allocate) {
  const auto gate_weight = gate ? std::optional(to_weight(*gate)) : std::nullopt;
  return make_layer(options, allocate, [&](const auto& own) {
    return Layer::activated(pointer_to(gate_weight), to_weight(up), to_moe_options(activation),
                            own);
  });
}

Layer make_moe(const MlpFields& routed_fields, const std::optional<MlpFields>& shared_fields,
               const MoeFields& moe_fields, const OptionFields& options, nb::handle allocate) {
  const Mlp routed(routed_fields);
  const std::optional<Mlp> shared(shared_fields);
  MoeOptions moe = to_moe_options(moe_fields);
  if (shared) {
    moe.shared_gate = pointer_to(shared->gate);
    moe.shared_up = &shared->up;
    moe.shared_down = &shared->down;
  }
  return make_layer(options, allocate, [&](const auto& own) {
    return Layer::moe(pointer_to(routed.gate), routed.up, routed.down, moe, own);
  });
}

Layer load_linear(const Checkpoint& checkpoint, const std::vector<std::string>& names,
                  const OptionFields& options, nb::handle allocate) {
  return make_layer(options, allocate,
                    [&](const auto& own) { return checkpoint.linear(names, own); });
}

Layer load_moe(const Checkpoint& checkpoint, const std::string& name, const OptionFields& options,
               nb::handle allocate) {
  return make_layer(options, allocate, [&](const auto& own) { return checkpoint.moe(name, own); });
}

// The arguments of anyfp4.Weight. Its codes and scales keep the checkpoint's files mapped.
auto read_weight(nb::handle checkpoint, const std::string& name) {
  const Weight own = nb::cast<const Checkpoint&>(checkpoint).weight(name);
  const auto bytes = [&](const void* data, int64_t width, int64_t stride) {
    const bool transposed = own.transposed != 0;
    return nb::ndarray<nb::numpy, const uint8_t>(
        data, {static_cast<size_t>(own.rows), static_cast<size_t>(width)}, checkpoint,
        {transposed ? own.transposed : stride, transposed ? stride : 1});
  };
  const auto floats = [](const float* data, int64_t count) {
    return data != nullptr ? std::optional(std::vector(data, data + count)) : std::nullopt;
  };
  return std::tuple(std::string(own.format),
                    bytes(own.codes, own.columns / 2, own.codes_row_stride),
                    bytes(own.scales, own.columns / own.block, own.scales_row_stride),
                    *own.global_scale, floats(own.input_scale, 1), floats(own.bias, own.rows),
                    floats(own.input_scale_fp8, 1), floats(own.pre_quant_scale, own.columns));
}

void dequantize(const Checkpoint& checkpoint, const std::string& name, Address out) {
  checkpoint.dequantize(name, ANYFP4_FP32, at(out));
}

auto layer_info(const Layer& layer) {
  const LayerInfo info = layer.info();
  return std::tuple(info.device, info.precision, info.layout, info.inputs, info.outputs,
                    info.experts, info.packed_bytes, info.workspace_limit, info.weight_count,
                    info.batch_invariant != 0, info.activates != 0, info.shared_rows,
                    info.expert_width, info.first_rows, info.atomic_sum != 0);
}

MoeFields moe_options(const Layer& layer) {
  const MoeOptions own = layer.moe_options();
  return {
      own.activation,           own.alpha, own.limit, own.beta, own.linear_beta, own.routed_scale,
      own.weights_on_input != 0};
}

auto weight_info(const Layer& layer, size_t index) {
  const WeightInfo info = layer.weight_info(index);
  return std::tuple(info.format, info.rows, info.columns, info.block, info.high_nibble_first != 0,
                    info.has_input_scale != 0, info.has_input_scale_fp8 != 0,
                    info.has_pre_quant_scale != 0, info.has_bias != 0);
}

Layer rebound(const Layer& layer, const std::vector<Address>& addresses) {
  std::vector<void*> arrays(addresses.size());
  std::transform(addresses.begin(), addresses.end(), arrays.begin(), at<void>);
  return layer.rebound(arrays);
}

void unpack(const Layer& layer, size_t index, const std::array<Address, 7>& addresses) {
  const auto& [codes, scales, global_scale, input_scale, input_scale_fp8, pre_quant_scale, bias] =
      addresses;
  WeightArrays arrays;
  arrays.codes = at(codes);
  arrays.scales = at(scales);
  arrays.global_scale = at<float>(global_scale);
  arrays.input_scale = at<float>(input_scale);
  arrays.input_scale_fp8 = at<float>(input_scale_fp8);
  arrays.pre_quant_scale = at<float>(pre_quant_scale);
  arrays.bias = at<float>(bias);
  layer.unpack(index, arrays);
}

// Without its rows, its workspace and its router. That is enough to ask about.
Call call_of(int64_t tokens, int32_t dtype, const RoutingFields& routing, const Text& kernel) {
  const auto& [top_k, ids, ids_dtype, weights, weights_dtype, map, map_size, shared_weights,
               shared_weights_dtype, addend, intermediate, route_fields] = routing;
  Call call;
  call.tokens = tokens;
  call.dtype = dtype;
  call.top_k = top_k;
  call.expert_ids = at(ids);
  call.ids_dtype = ids_dtype;
  call.expert_weights = at(weights);
  call.weights_dtype = weights_dtype;
  call.expert_map = at<int32_t>(map);
  call.expert_map_size = map_size;
  call.shared_weights = at(shared_weights);
  call.shared_weights_dtype = shared_weights_dtype;
  call.addend = at(addend);
  call.intermediate = at(intermediate);
  call.kernel = c_text(kernel);
  return call;
}

void run(const Layer& layer, int64_t tokens, int32_t dtype, RowFields x, RowFields out,
         RowFields workspace, const RoutingFields& routing, Address stream, const Text& kernel) {
  const auto& route_fields = std::get<std::optional<RouteFields>>(routing);
  const auto router = route_fields ? std::optional(to_route_call(*route_fields)) : std::nullopt;
  Call call = call_of(tokens, dtype, routing, kernel);
  call.x = at(std::get<0>(x));
  call.x_stride = std::get<1>(x);
  call.out = at(std::get<0>(out));
  call.out_stride = std::get<1>(out);
  call.workspace = at(std::get<0>(workspace));
  call.workspace_bytes = std::get<1>(workspace);
  call.route = pointer_to(router);
  call.stream = at(stream);
  layer.run(call);
}

template <auto kQuestion>
auto about_call(const Layer& layer, int64_t tokens, int32_t dtype, const RoutingFields& routing,
                const Text& kernel) {
  return (layer.*kQuestion)(call_of(tokens, dtype, routing, kernel));
}

std::string plan_folder(const std::filesystem::path& folder, const Text& gpu, const Text& precision,
                        int64_t tokens, int64_t tensor_parallel, int64_t expert_parallel) {
  PlanOptions options;
  options.gpu = c_text(gpu);
  options.precision = c_text(precision);
  options.tokens = tokens;
  options.tensor_parallel = tensor_parallel;
  options.expert_parallel = expert_parallel;
  return plan_model(folder, options);
}

void translate(const std::exception_ptr& thrown, void* checkpoint_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.status() == ANYFP4_INVALID_ARGUMENT) type = PyExc_ValueError;
    if (error.status() == ANYFP4_OUT_OF_MEMORY) type = PyExc_MemoryError;
    if (error.status() == ANYFP4_BAD_CHECKPOINT) type = static_cast<PyObject*>(checkpoint_error);
    // A message may quote a path or a file, which needn't be UTF-8.
    const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
    PyErr_SetObject(type,
                    nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "backslashreplace")).ptr());
  }
}

void bind(nb::module_& module) {
  PyObject* checkpoint_error = PyErr_NewExceptionWithDoc(
      "anyfp4.CheckpointError", "A checkpoint is damaged, or not understood.", nullptr, nullptr);
  module.attr("CheckpointError") = nb::handle(checkpoint_error);
  nb::register_exception_translator(translate, checkpoint_error);
  nb::set_leak_warnings(false);  // Servers freeze their objects, and exit with layers alive.
  module.attr("version") = anyfp4_version();
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  const auto any = nb::arg();
  const auto allocate = nb::arg().none();

  nb::class_<Layer>(module, "Layer")
      .def("info", layer_info)
      .def("moe_options", moe_options)
      .def("weight_info", weight_info, unlocked)
      .def("rebound", rebound, unlocked)
      .def("unpack", unpack, unlocked)
      .def("workspace_bytes", &Layer::workspace_bytes)
      .def("run", run, unlocked)
      .def("call_workspace_bytes", about_call<&Layer::call_workspace_bytes>)
      .def("plan", about_call<&Layer::plan>);

  const auto any_or_none = nb::arg().none();
  nb::class_<Eager>(module, "Eager")
      .def(nb::init<nb::object, nb::handle, const nb::list&>())
      .def("may_skip_op", &Eager::may_skip_op)
      .def("linear", &Eager::linear, any_or_none)
      .def("moe", &Eager::moe, any_or_none, any_or_none, any_or_none, any_or_none);

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("describe", &Checkpoint::describe)
      .def("contents", &Checkpoint::contents)
      .def("weight", read_weight)
      .def("dequantize", dequantize, unlocked)
      .def("linear", load_linear, any, any, allocate)
      .def("moe", load_moe, any, any, allocate);

  module.def("linear", make_linear, any, any, allocate);
  module.def("activated", make_activated, nb::arg().none(), any, any, any, allocate);
  module.def("moe", make_moe, any, nb::arg().none(), any, any, allocate);
  module.def("router_logits", find_logits, unlocked);
  module.def(
      "route", [](const RouteFields& fields) { route(to_route_call(fields)); }, unlocked);
  module.def("describe_declaration", describe_declaration);
  module.def("list_tensors",
             [](const std::filesystem::path& folder) { return list_tensors(folder); });
  module.def("plan_model", plan_folder, unlocked);
  module.def(
      "open_checkpoint", [](const std::filesystem::path& folder) { return Checkpoint(folder); },
      unlocked);
}

}  // namespace
}  // namespace anyfp4

NB_MODULE(_native, module) { anyfp4::bind(module); }  // NOLINT
