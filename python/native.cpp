// Binds the C++ wrapper. Arrays arrive as addresses: the package has checked them, and keeps them
// alive.

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "anyfp4/anyfp4.hpp"

namespace nb = nanobind;

namespace anyfp4 {
namespace {

using Text = std::optional<std::string>;
using Address = uintptr_t;

// These mirror the named tuples of _arguments.py.
using WeightFields = std::tuple<std::string, int64_t, int64_t, int64_t, int32_t, bool, Address,
                                Address, Address, Address, Address, Address, Address>;
using OptionFields = std::tuple<Text, Text, Text, size_t>;
using MoeFields = std::tuple<std::string, float, float, float, float, float, bool>;
using RowFields = std::tuple<Address, int64_t>;
using RoutingFields = std::tuple<int64_t, Address, int32_t, Address, int32_t, Address, int64_t>;
using RouteFields =
    std::tuple<std::string, int64_t, int32_t, int32_t, Address, int64_t, int32_t, std::string, bool,
               float, Address, Address, Address, int32_t, int32_t, Address, Address, Address>;

const char* c_text(const Text& text) { return text ? text->c_str() : nullptr; }

template <typename T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Each of these three results points into its argument.
Weight to_weight(const WeightFields& fields) {
  const auto& [format, experts, rows, columns, block, high_nibble_first, codes, scales,
               global_scale, input_scale, input_scale_fp8, pre_quant_scale, bias] = fields;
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
  return weight;
}

LayerOptions to_options(const OptionFields& fields) {
  const auto& [device, precision, layout, workspace_limit] = fields;
  LayerOptions options;
  options.device = c_text(device);
  options.precision = c_text(precision);
  options.layout = c_text(layout);
  options.workspace_limit = workspace_limit;
  return options;
}

MoeOptions to_moe_options(const MoeFields& fields) {
  MoeOptions options;
  std::tie(std::ignore, options.alpha, options.limit, options.beta, options.linear_beta,
           options.routed_scale, options.weights_on_input) = fields;
  options.activation = std::get<0>(fields).c_str();
  return options;
}

Layer make_linear(const std::vector<WeightFields>& parts, const OptionFields& options) {
  std::vector<Weight> weights(parts.size());
  std::transform(parts.begin(), parts.end(), weights.begin(), to_weight);
  return Layer::linear(weights, to_options(options));
}

Layer make_moe(const std::optional<WeightFields>& gate, const WeightFields& up,
               const WeightFields& down, const MoeFields& moe, const OptionFields& options) {
  const Weight gate_weight = gate ? to_weight(*gate) : Weight();
  return Layer::moe(gate ? &gate_weight : nullptr, to_weight(up), to_weight(down),
                    to_moe_options(moe), to_options(options));
}

void run(const Layer& layer, int64_t tokens, int32_t dtype, RowFields x, RowFields out,
         RowFields workspace, const RoutingFields& routing, Address stream, const Text& kernel) {
  const auto& [top_k, ids, ids_dtype, weights, weights_dtype, map, map_size] = routing;
  Call call;
  call.tokens = tokens;
  call.dtype = dtype;
  call.x = at(std::get<0>(x));
  call.x_stride = std::get<1>(x);
  call.out = at(std::get<0>(out));
  call.out_stride = std::get<1>(out);
  call.workspace = at(std::get<0>(workspace));
  call.workspace_bytes = std::get<1>(workspace);
  call.top_k = top_k;
  call.expert_ids = at(ids);
  call.ids_dtype = ids_dtype;
  call.expert_weights = at(weights);
  call.weights_dtype = weights_dtype;
  call.expert_map = at<int32_t>(map);
  call.expert_map_size = map_size;
  call.stream = at(stream);
  call.kernel = c_text(kernel);
  layer.run(call);
}

void route_logits(const RouteFields& fields) {
  const auto& [device, tokens, experts, top_k, logits, stride, dtype, scoring, normalize, scale,
               logit_bias, correction_bias, expert_scale, groups, top_groups, ids, weights,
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
  call.expert_ids = at<int32_t>(ids);
  call.expert_weights = at<float>(weights);
  call.stream = at(stream);
  route(call);
}

std::string plan_layer(const Layer& layer, int64_t tokens, int64_t top_k, int32_t dtype,
                       const Text& kernel, uintptr_t map, int64_t map_size) {
  Call call;
  call.expert_map = at<int32_t>(map);
  call.expert_map_size = map_size;
  call.tokens = tokens;
  call.top_k = top_k;
  call.dtype = dtype;
  call.kernel = c_text(kernel);
  return layer.plan(call);
}

std::string plan_folder(const std::filesystem::path& folder, const Text& gpu, const Text& precision,
                        int64_t tokens, int64_t tensor_parallel) {
  PlanOptions options;
  options.gpu = c_text(gpu);
  options.precision = c_text(precision);
  options.tokens = tokens;
  options.tensor_parallel = tensor_parallel;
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
  module.attr("version") = anyfp4_version();
  const nb::call_guard<nb::gil_scoped_release> unlocked;

  nb::class_<Layer>(module, "Layer")
      .def("info",
           [](const Layer& layer) {
             const LayerInfo info = layer.info();
             return std::tuple(info.device, info.precision, info.inputs, info.outputs, info.experts,
                               info.packed_bytes);
           })
      .def("workspace_bytes", &Layer::workspace_bytes)
      .def("run", run, unlocked)
      .def("plan", plan_layer);

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("describe", &Checkpoint::describe)
      .def(
          "linear",
          [](const Checkpoint& checkpoint, const std::vector<std::string>& names,
             const OptionFields& options) { return checkpoint.linear(names, to_options(options)); },
          unlocked)
      .def(
          "moe",
          [](const Checkpoint& checkpoint, const std::string& name, const OptionFields& options) {
            return checkpoint.moe(name, to_options(options));
          },
          unlocked);

  module.def("linear", make_linear, unlocked);
  module.def("moe", make_moe, unlocked);
  module.def("route", route_logits, unlocked);
  module.def("plan_model", plan_folder, unlocked);
  module.def(
      "open_checkpoint", [](const std::filesystem::path& folder) { return Checkpoint(folder); },
      unlocked);
}

}  // namespace
}  // namespace anyfp4

NB_MODULE(_native, module) { anyfp4::bind(module); }  // NOLINT
